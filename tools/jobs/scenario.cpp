#include "radiance/jobs/scenario.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "radiance/core/error.hpp"
#include "radiance/fixtures/constraint.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {
namespace {

// Each op takes the constraints whose axes it has, so one that none takes is a mistake.
void check_constraint(const std::string& text, const std::vector<std::string>& ops) {
  for (const std::string& op : ops) {
    try {
      constraints_of(find_op(op), {{constraints_name, {text}}});
      return;
    } catch (const InputError&) {
      if (&op == &ops.back()) throw;
    }
  }
}

}  // namespace

ScenarioOptions plan_scenarios(const CaseChoice& choice, std::optional<Index> steps, const std::vector<Kernel>& kernels,
                               bool is_given) {
  if (is_given && (choice.cases || choice.seed || steps || !choice.assignments.empty() || !choice.model.empty() ||
                   !choice.shard.empty()))
    throw InputError(
        "--cases, --seed, --steps, --set, --model and --shard are for generated schedules, not a given one");
  const ScenarioOptions defaults;
  ScenarioOptions options{choice.plan(kernels.front()).options, steps.value_or(defaults.most_steps)};
  if (options.most_steps < 2 || options.most_steps > most_steps)
    throw InputError(fmt::format("steps must be from 2 to {}, not {}", most_steps, options.most_steps));
  std::vector<std::string> ops;
  for (const Kernel& kernel : kernels)
    options.narrowing_by_op[kernel.op] = choice.with_preset(find_op(ops.emplace_back(kernel.op)));
  choice.check_assignments(ops);
  for (const std::string& assignment : choice.assignments) {
    const auto [name, value] = parse_assignment(assignment);
    if (contains({"lengths", "tokens", "extra_rows", "law"}, name))
      throw InputError(name + " cannot be set for a schedule");
    if (name == constraints_name) check_constraint(value, ops);
  }
  options.run.generate = defaults.run.generate;
  if (!choice.cases) options.run.cases = choice.model.empty() ? defaults.run.cases : 3;
  return options;
}

Report run_line_ups(const std::vector<Kernel>& kernels, Device& device, ScenarioOptions options,
                    const ShowProgress& show) {
  const std::vector<KernelGroup> groups = kernel_groups(kernels);
  if (groups.empty()) throw InputError("none of the kernels carries state from call to call");
  std::vector<std::string> unused;
  for (const Kernel& kernel : kernels) {
    const auto has_it = [&](const KernelGroup& group) { return std::ranges::count(group, &kernel) > 0; };
    if (std::ranges::none_of(groups, has_it)) unused.push_back(kernel.name);
  }
  Tally tally("schedules", std::ssize(groups) * shard_size(options.run), show);
  options.run.on_result = [&](const Result& result) { tally.add(result.verdict.is_wrong()); };
  options.run.isolation = tally.ticking(options.run.isolation);
  Report report = run_scenarios(kernels, device, options);
  if (!unused.empty()) report.notes.push_back("these kernels carry no state, and were not run: " + join(unused, ", "));
  return report;
}

}  // namespace radiance
