#pragma once

#include "radiance/check/execute.hpp"

namespace radiance {

/// Runs the second call that the law compares with `done`, the fixture's own. This serves the laws layout, padding,
/// batch and split. Throws Decline if the kernel declines that call, or if the case leaves nothing to compare.
std::vector<Finding> test_law(std::string_view law, const Fixture& fixture, const Call& done, const Kernel& kernel,
                              Device& device);

}  // namespace radiance
