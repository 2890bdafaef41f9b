// Runs schedules, and shrinks those that fail.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "kernel_group.hpp"
#include "player.hpp"
#include "shrink.hpp"

namespace radiance {
namespace {

using namespace scenario;

// Each attempt costs a GPU a new context, and a hang its timeout.
constexpr std::chrono::seconds longest_shrinking{45};

class Runner {
 public:
  Runner(const std::vector<Kernel>& kernels, Device& device, const RunOptions& options)
      : kernels_(kernels), device_(device), options_(options) {}

  /// Each schedule gets a fresh process.
  Player player(const JudgeOptions& judging) const {
    Isolation isolation = options_.isolation;
    isolation.is_single_use = true;
    return {kernels_, device_, judging, isolation};
  }

  Outcome attempt(const Schedule& schedule, const JudgeOptions& judging) const {
    Player alone = player(judging);
    alone.start(schedule);
    return alone.finish().second;
  }

  // Each schedule is another model's server, so what a kernel kept from an earlier one is not held against it.
  Outcome confirm(const Schedule& schedule, Outcome failure, Player& player) const {
    Outcome alone = attempt(schedule, options_.judge);
    if (alone.verdict.is_wrong() || player.fails_again()) return alone;
    failure.verdict.notes.emplace_back("it does not fail every time, so the rerun may pass. That points to a race");
    return failure;
  }

  Result result_of(const Schedule& schedule, const Outcome& outcome, bool shrinks) const {
    std::vector<std::string> names;
    std::ranges::transform(schedule.members, std::back_inserter(names), &Member::kernel);
    Result result{schedule.members.front().settings.op->name, join(names, " + "), schedule.text(), false,
                  outcome.verdict};
    if (result.verdict.is_wrong()) {
      result.meta = {{"kernel", outcome.kernel}, {"step", std::to_string(outcome.step + 1)}};
      if (shrinks) result.shrunk = shrink(schedule, outcome);
      if (!options_.rerun_command.empty()) {
        result.rerun = fmt::format("{} --case {}", options_.rerun_command,
                                   shell_word(result.shrunk ? result.shrunk->line : result.subject));
      }
    }
    if (options_.on_result) options_.on_result(result);
    return result;
  }

 private:
  Shrunk shrink(const Schedule& failing, const Outcome& failure) const {
    JudgeOptions quick = options_.judge;
    quick.explain = quick.detail = false;
    const auto deadline = std::chrono::steady_clock::now() + longest_shrinking;
    Verdict latest = failure.verdict;
    const auto still_fails = [&](const Schedule& candidate) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      const Outcome outcome = attempt(candidate, quick);
      if (outcome.fails_like(failure)) latest = outcome.verdict;
      return outcome.fails_like(failure);
    };
    Schedule cut = failing;
    cut.steps.resize(failure.step + 1);
    // Later steps size the pools, so even dropping them has to be tried.
    const Schedule shortest = shrink_schedule(still_fails(cut) ? cut : failing, kernels_, still_fails);
    return {shortest.text(), latest};
  }

  const std::vector<Kernel>& kernels_;
  Device& device_;
  const RunOptions& options_;
};

// Everything that decides which schedules run and how they are judged, apart from the shard.
std::string identity_of(const std::vector<Kernel>& kernels, const Device& device, const ScenarioOptions& options) {
  const RunOptions& run = options.run;
  Random digest = Random(options.most_steps).fork(run.judge.recipe).fork(run.judge.max_ulp.value_or(-1));
  for (const std::string& entry : run.judge.accept) digest = digest.fork(entry);
  for (const Kernel& kernel : kernels) digest = digest.fork(kernel.name);
  auto narrowings = options.narrowing_by_op;
  narrowings[""] = run.generate.narrowing;
  for (const auto& [op, narrowing] : narrowings) {
    for (const auto& [name, values] : narrowing) digest = digest.fork(op).fork(name).fork(join(values, " "));
  }
  return fmt::format("{} schedules on {}, seed {}, settings {:016x}", run.cases, device.backend(), run.seed,
                     digest.bits());
}

}  // namespace

Result run_schedule(const Schedule& schedule, const std::vector<Kernel>& kernels, Device& device,
                    const ScenarioOptions& options) {
  const Runner runner(kernels, device, options.run);
  return runner.result_of(schedule, runner.attempt(schedule, options.run.judge), options.run.shrink);
}

Report run_scenarios(const std::vector<Kernel>& kernels, Device& device, const ScenarioOptions& options) {
  const RunOptions& run = options.run;
  const Runner runner(kernels, device, run);
  Report report{.device = device.description(), .shard = run.shard};
  report.shard.run = identity_of(kernels, device, options);
  // A GPU context takes longer to open than a schedule to play, so processes are kept until a line-up fails in one.
  Player kept(kernels, device, run.judge, run.isolation);
  for (const KernelGroup& kernel_group : kernel_groups(kernels)) {
    Player fresh = runner.player(run.judge);
    Player* player = &kept;
    Index next = run.shard.index - 1;
    for (Index index = next, failures = 0; index < run.cases && failures < run.failure_limit;
         index += run.shard.count) {
      for (; next < run.cases && player->has_room(); next += run.shard.count)
        player->start(generate_schedule(kernel_group, next, options));
      auto [schedule, outcome] = player->finish();
      if (outcome.verdict.is_wrong() && player == &kept) {
        kept.cancel();
        if (kept.had_history()) outcome = runner.confirm(schedule, std::move(outcome), kept);
        player = &fresh;
        next = index + run.shard.count;
      }
      report.results.push_back(runner.result_of(schedule, outcome, run.shrink && failures == 0));
      if (outcome.verdict.is_wrong()) ++failures;
    }
  }
  return report;
}

}  // namespace radiance
