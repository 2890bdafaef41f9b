#include "radiance/selftest/score.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>

#include "processes.hpp"
#include "radiance/check/json.hpp"
#include "radiance/check/scenario.hpp"
#include "radiance/core/error.hpp"
#include "radiance/device/backend.hpp"
#include "tolerance.hpp"

namespace radiance::selftest {
namespace {

// About as many as a well-parametrised unit test has.
constexpr Index tolerance_cases = 20;

// Opened in a child, since a GPU runtime does not survive a fork.
std::string describe_device(const std::string& backend) {
  std::string description;
  const auto open = [&](Index) { return open_backend(backend).device->description(); };
  in_processes(1, 1, open, [&](Index, const Answer& answer) { description = answer.text.value_or(""); });
  if (description.empty()) throw NoDevice(fmt::format("the {} back end has no device", backend));
  return description;
}

// Answers with the counts of cases, then the failure if there is one.
std::string run(const Subject& subject, const ScoreOptions& options, std::uint64_t seed) {
  RunOptions ordinary = subject.in_schedules ? ScenarioOptions().run : RunOptions();
  ordinary.seed = seed;
  ordinary.isolation.workers = 1;
  ordinary.cases = options.cases.value_or(ordinary.cases);
  // The first failure settles the matter, and nobody reads why it failed.
  ordinary.failure_limit = 1;
  ordinary.shrink = ordinary.judge.explain = false;
  const std::shared_ptr<Device> device = open_backend(options.backend).device;
  const Report report = subject.in_schedules ? run_scenarios({subject.kernel}, *device, {ordinary})
                                             : run_kernel(subject.kernel, *device, ordinary);
  const auto failure = std::ranges::find_if(report.results, &Verdict::is_wrong, &Result::verdict);
  return fmt::format("{} {} {} {}", report.results.size(), report.count(Status::pass),
                     report.count(Status::inconclusive), failure != report.results.end() ? to_json(*failure) : "");
}

void record(Outcome& outcome, const Answer& answer) {
  ++outcome.runs;
  outcome.seconds += answer.seconds;
  outcome.oracle_died |= !answer.text;
  if (!answer.text) return;
  std::istringstream words(*answer.text);
  Index cases = 0;
  Index passed = 0;
  Index inconclusive = 0;
  std::string failure;
  std::getline(words >> cases >> passed >> inconclusive >> std::ws, failure, '\0');
  outcome.cases += cases;
  outcome.passed += passed;
  outcome.inconclusive += inconclusive;
  outcome.longest_run = std::max(outcome.longest_run, cases);
  if (failure.empty()) return;
  ++outcome.failed_runs;
  if (!outcome.failure) outcome.failure = result_from_json(failure);
}

}  // namespace

bool Score::ok() const { return std::ranges::all_of(outcomes, &Outcome::is_as_expected); }

Score score(const Subjects& subjects, const ScoreOptions& options) {
  Score result{describe_device(options.backend)};
  for (const Subject& subject : subjects)
    result.outcomes.push_back({subject.kernel.name, subject.kernel.op, subject.kind, subject.incident});
  const Index count = std::ssize(subjects);
  const Index runs = count * options.rounds;
  const Index total = runs + (options.with_tolerance ? count : 0);
  const auto work = [&](Index job) -> std::string {
    const Subject& subject = subjects[job % count];
    if (job < runs) return run(subject, options, options.seed + (options.rounds > 1 ? job : 0));
    return passes_fixed_tolerance(subject.kernel, options.seed, options.cases.value_or(tolerance_cases)) ? "passed"
                                                                                                         : "failed";
  };
  Index done = 0;
  in_processes(total, options.jobs, work, [&](Index job, const Answer& answer) {
    Outcome& outcome = result.outcomes[job % count];
    if (job < runs) record(outcome, answer);
    // A crash fails the usual test too.
    if (job >= runs) outcome.fails_tolerance = answer.text != "passed";
    if (options.on_progress) options.on_progress(++done, total);
  });
  return result;
}

}  // namespace radiance::selftest
