// Plays each schedule in a worker of its own, and shrinks those that fail.
#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>

#include "lineup.hpp"
#include "play.hpp"
#include "shrink.hpp"

namespace radiance {
namespace {

using namespace scenario;

// Each attempt costs a GPU a new context, and a hang its timeout.
constexpr std::chrono::seconds longest_shrinking{45};

struct Outcome {
  Verdict verdict;
  std::string kernel;  ///< The one that went wrong, if any did.
  std::size_t step = 0;

  bool fails_like(const Outcome& original) const {
    const Finding& wanted = original.verdict.findings.front();
    return kernel == original.kernel && std::ranges::any_of(verdict.findings, [&](const Finding& found) {
             return found.kind == wanted.kind && found.operand == wanted.operand;
           });
  }
};

// In memory that is shared with the worker, so that it outlasts a crash.
std::shared_ptr<Progress> shared_progress() {
  void* const memory = mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {new (memory) Progress, [](Progress* progress) { munmap(progress, sizeof(Progress)); }};
}

class Runner {
 public:
  Runner(const std::vector<Kernel>& kernels, Device& device, const RunOptions& options)
      : kernels_(kernels), device_(device), options_(options) {}

  Result run(const Schedule& schedule, bool shrinks) const {
    const Outcome outcome = attempt(schedule, options_.judge);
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
  Outcome attempt(const Schedule& schedule, const JudgeOptions& judging) const {
    const Lineup lineup = checked_lineup(schedule, kernels_);
    const std::shared_ptr<Progress> progress = shared_progress();
    Verdict verdict =
        isolate(device_, [&] { return play(schedule, lineup, device_, judging, *progress); }, options_.isolation);
    if (!verdict.is_wrong()) return {std::move(verdict)};
    const auto [step, member] = *progress;
    verdict.notes.insert(verdict.notes.begin(),
                         fmt::format("{} went wrong in step {} of {}: {}", lineup.at(member)->name, step + 1,
                                     schedule.steps.size(), schedule.steps.at(step).text()));
    return {std::move(verdict), lineup[member]->name, step};
  }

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
  return Runner(kernels, device, options.run).run(schedule, options.run.shrink);
}

Report run_scenarios(const std::vector<Kernel>& kernels, Device& device, const ScenarioOptions& options) {
  const RunOptions& run = options.run;
  const Runner runner(kernels, device, run);
  Report report{.device = device.description(), .shard = run.shard};
  report.shard.run = identity_of(kernels, device, options);
  for (const Lineup& lineup : lineups(kernels)) {
    for (Index index = run.shard.index - 1, failures = 0; index < run.cases && failures < run.failure_limit;
         index += run.shard.count) {
      report.results.push_back(runner.run(generate_schedule(lineup, index, options), run.shrink && failures == 0));
      if (report.results.back().verdict.is_wrong()) ++failures;
    }
  }
  return report;
}

}  // namespace radiance
