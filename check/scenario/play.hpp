#pragma once

#include "radiance/check/scenario.hpp"

namespace radiance::scenario {

struct Progress {
  std::size_t step = 0;
  std::size_t member = 0;
};

/// Plays the steps in this process until one is wrong. `progress` is kept at the call that is running.
Verdict play(const Schedule& schedule, const KernelGroup& kernel_group, Device& device, const JudgeOptions& options,
             Progress& progress);

}  // namespace radiance::scenario
