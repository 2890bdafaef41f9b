#pragma once

#include "radiance/check/scenario.hpp"
#include "radiance/jobs/case_choice.hpp"
#include "radiance/jobs/progress.hpp"

namespace radiance {

/// A longer schedule might not fit in a file that can be run again.
inline constexpr Index most_steps = 10'000;

/// A user's choice of schedules, whose `cases` counts those of each line-up. `is_given` says that none is generated.
/// Throws an InputError for a choice that makes no sense.
ScenarioOptions plan_scenarios(const CaseChoice& choice, std::optional<Index> steps, const std::vector<Kernel>& kernels,
                               bool is_given);

/// As run_scenarios, and notes the kernels that carry no state. Throws an InputError if none does.
Report run_line_ups(const std::vector<Kernel>& kernels, Device& device, ScenarioOptions options,
                    const ShowProgress& show);

}  // namespace radiance
