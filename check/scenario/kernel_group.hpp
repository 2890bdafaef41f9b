#pragma once

#include "radiance/check/scenario.hpp"

namespace radiance::scenario {

/// The kernel of each member. Throws an InputError if one is missing, or the schedule cannot be played.
KernelGroup checked_group(const Schedule& schedule, const std::vector<Kernel>& kernels);

}  // namespace radiance::scenario
