// Runs kernels through serving schedules. Each step starts from the states that the kernels themselves left, and is
// judged as one call, whole pools included.
#pragma once

#include "radiance/check/run.hpp"
#include "radiance/check/schedule.hpp"

namespace radiance {

struct ScenarioOptions {
  /// `cases` counts the schedules of each line-up. Each op takes from the narrowing the settings that it has.
  RunOptions run{.cases = 20, .generate = {.budget = 1 << 17}};
  Index most_steps = 24;
  /// Takes the place of the run's narrowing for the ops that it names.
  std::map<std::string, Narrowing> narrowing_by_op;
};

/// Kernels that serve the same states: a decode kernel and the prefill kernels that fit it, or an attention kernel and
/// one that writes its cache. The first sets the sizes.
using KernelGroup = std::vector<const Kernel*>;

/// Every kernel of an op that carries state is in at least one line-up. The others are in none.
std::vector<KernelGroup> kernel_groups(const std::vector<Kernel>& kernels);

/// Schedule `index` of the endless series that the seed names.
Schedule generate_schedule(const KernelGroup& kernel_group, Index index, const ScenarioOptions& options = {});

/// Runs one schedule, and shrinks it if it fails. The result's subject and shrunk line are schedules. Throws an
/// InputError if a member is not among `kernels`, or the members' states do not agree.
Result run_schedule(const Schedule& schedule, const std::vector<Kernel>& kernels, Device& device,
                    const ScenarioOptions& options = {});

/// Runs generated schedules on each line-up. Where no kernel serves a state in a step, drawn values stand in for its
/// work, so one kernel alone can be tried too.
Report run_scenarios(const std::vector<Kernel>& kernels, Device& device, const ScenarioOptions& options = {});

}  // namespace radiance
