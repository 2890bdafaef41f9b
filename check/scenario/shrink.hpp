#pragma once

#include "radiance/check/scenario.hpp"

namespace radiance::scenario {

/// The shortest and simplest schedule that it finds for which `still_fails` holds.
Schedule shrink_schedule(Schedule failing, const std::vector<Kernel>& kernels,
                         const std::function<bool(const Schedule&)>& still_fails);

}  // namespace radiance::scenario
