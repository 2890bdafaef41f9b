// What a recording did not see, so that a green report is not taken for more than it shows.
#pragma once

#include "radiance/check/report.hpp"

namespace radiance {

/// "judged 1,080 calls; not seen: a.b (60), c (2); no captures of layers 3-5, 9". It names the `most` commonest.
/// Empty if no recording kept count.
std::string describe_unseen(const Report& report, std::size_t most = 1000);

}  // namespace radiance
