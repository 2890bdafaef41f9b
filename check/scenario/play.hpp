#pragma once

#include "radiance/check/scenario.hpp"

namespace radiance::scenario {

/// The kernel of each member. Throws an InputError if one is missing, or the schedule cannot be played.
Lineup checked_lineup(const Schedule& schedule, const std::vector<Kernel>& kernels);

/// Plays the steps until one is wrong. The result then names that step's op and kernel, and its meta has "step".
Result play(const Schedule& schedule, const Lineup& lineup, Device& device, const JudgeOptions& options);

}  // namespace radiance::scenario
