#include <fmt/core.h>

#include <algorithm>

#include "play.hpp"
#include "shrink.hpp"

namespace radiance {
namespace {

using namespace scenario;

bool fails_alike(const Result& result, const Result& original) {
  const Finding& wanted = original.verdict.findings.front();
  return result.kernel == original.kernel && std::ranges::any_of(result.verdict.findings, [&](const Finding& found) {
           return found.kind == wanted.kind && found.operand == wanted.operand;
         });
}

Shrunk shrink_failure(Schedule schedule, const Result& failure, const std::vector<Kernel>& kernels, Device& device,
                      const JudgeOptions& options) {
  JudgeOptions quick = options;
  quick.explain = false;
  const auto still_fails = [&](const Schedule& candidate) {
    return fails_alike(play(candidate, checked_lineup(candidate, kernels), device, quick), failure);
  };
  schedule = shrink_schedule(schedule, kernels, still_fails);
  return {schedule.text(), play(schedule, checked_lineup(schedule, kernels), device, options).verdict};
}

Result run_once(const Schedule& schedule, const std::vector<Kernel>& kernels, Device& device, const RunOptions& options,
                bool shrinks) {
  const Lineup lineup = checked_lineup(schedule, kernels);
  Result result = play(schedule, lineup, device, options.judge);
  result.subject = schedule.text();
  if (result.verdict.is_wrong()) {
    if (shrinks) result.shrunk = shrink_failure(schedule, result, kernels, device, options.judge);
    if (!options.rerun_command.empty()) {
      result.rerun = fmt::format("{} --case {}", options.rerun_command,
                                 shell_word(result.shrunk ? result.shrunk->line : result.subject));
    }
    result.meta["kernel"] = result.kernel;
  }
  std::vector<std::string> names;
  for (const Kernel* kernel : lineup) names.push_back(kernel->name);
  result.op = lineup.front()->op;
  result.kernel = join(names, " + ");
  if (options.on_result) options.on_result(result);
  return result;
}

}  // namespace

Result run_schedule(const Schedule& schedule, const std::vector<Kernel>& kernels, Device& device,
                    const ScenarioOptions& options) {
  return run_once(schedule, kernels, device, options.run, options.run.shrink);
}

Report run_scenarios(const std::vector<Kernel>& kernels, Device& device, const ScenarioOptions& options) {
  const RunOptions& run = options.run;
  Report report{.device = device.description(), .shard = run.shard};
  for (const Lineup& lineup : lineups(kernels)) {
    for (Index index = run.shard.index - 1, failures = 0; index < run.cases && failures < run.failure_limit;
         index += run.shard.count) {
      report.results.push_back(
          run_once(generate_schedule(lineup, index, options), kernels, device, run, run.shrink && failures == 0));
      if (report.results.back().verdict.is_wrong()) ++failures;
    }
  }
  return report;
}

}  // namespace radiance
