// Whether a comparison that found nothing wrong could have found something.
#pragma once

#include "comparator.hpp"

namespace radiance {

/// The reasons that a call is inconclusive. There are none if it is not.
std::vector<std::string> why_inconclusive(const Call& call, const Comparator& comparator);

}  // namespace radiance
