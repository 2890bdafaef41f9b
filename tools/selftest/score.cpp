#include "radiance/selftest/score.hpp"

#include <algorithm>

#include "radiance/check/scenario.hpp"
#include "tolerance.hpp"

namespace radiance::selftest {
namespace {

// What a finding shows. A fault that is caught by another kind of finding than its own is caught by accident.
std::string_view symptom_of(const Finding& finding) {
  if (finding.kind == "law") return "a broken law";
  return contains({"crash", "guard", "input", "stream"}, finding.kind) ? "damage" : "a wrong result";
}

std::string expected_of(const Subject& subject) {
  if (!subject.kind) return "";
  if (!subject.kernel.laws.empty() && subject.kind != Kind::race) return "a broken law";
  switch (*subject.kind) {
    case Kind::precision:
    case Kind::range:
    case Kind::dispatch:
    case Kind::rounding:
    case Kind::zero:
      return "a wrong result";
    case Kind::race:
      return "a wrong result, damage or a broken law";
    default:
      // A wrong address or count can hit anything.
      return "a wrong result or damage";
  }
}

Report run(const Subject& subject, Device& device, const ScoreOptions& options, std::uint64_t seed) {
  RunOptions ordinary = subject.in_schedules ? ScenarioOptions().run : RunOptions();
  // A schedule is many calls, so there are as many fewer of them as by default.
  if (options.cases) ordinary.cases = ceil_div(*options.cases * ordinary.cases, RunOptions().cases);
  ordinary.seed = seed;
  ordinary.isolation.workers = options.jobs;
  // The first failure settles the matter, and nobody reads why it failed.
  ordinary.failure_limit = 1;
  ordinary.shrink = ordinary.judge.explain = false;
  // Only a fault of precision or rounding may be merely coarse. Any other is caught only if it is called wrong.
  if (subject.is_fault() && subject.kind != Kind::precision && subject.kind != Kind::rounding)
    ordinary.judge.accept = {"coarse"};
  return subject.in_schedules ? run_scenarios({subject.kernel}, device, {ordinary})
                              : run_kernel(subject.kernel, device, ordinary);
}

void record(Outcome& outcome, const Report& report) {
  ++outcome.runs;
  outcome.cases += std::ssize(report.results);
  outcome.passed += report.count(Status::pass);
  outcome.inconclusive += report.count(Status::inconclusive);
  outcome.longest_run = std::max<Index>(outcome.longest_run, std::ssize(report.results));
  const auto failure = std::ranges::find_if(report.results, &Verdict::is_wrong, &Result::verdict);
  if (failure == report.results.end()) return;
  outcome.failures.push_back(*failure);
  const auto is_expected = [&](const Finding& finding) {
    return outcome.expected.find(symptom_of(finding)) != std::string::npos;
  };
  outcome.catches += std::ranges::any_of(failure->verdict.findings, is_expected) ? 1 : 0;
}

}  // namespace

bool Score::ok() const {
  Index runs = 0;
  Index catches = 0;
  for (const Outcome& outcome : outcomes) {
    if (!outcome.is_pair() && !outcome.is_as_expected()) return false;
    runs += outcome.is_pair() ? outcome.runs : 0;
    catches += outcome.is_pair() ? outcome.catches : 0;
  }
  return 100 * catches >= 95 * runs;
}

Score score(const Subjects& subjects, Device& device, const ScoreOptions& options) {
  Score result{device.description()};
  std::uint64_t seed = options.seed;
  for (const Subject& subject : subjects) {
    Outcome outcome{subject.kernel.name,  subject.kernel.op,     subject.kind,        subject.incident,
                    subject.is_generated, subject.is_blind_spot, expected_of(subject)};
    for (Index round = 0; round < options.rounds; ++round)
      record(outcome, run(subject, device, options, options.rounds > 1 ? seed++ : seed));
    if (options.with_tolerance)
      outcome.fails_tolerance =
          fails_fixed_tolerance(subject.kernel, device, options.seed, options.cases.value_or(default_cases));
    result.outcomes.push_back(std::move(outcome));
    if (options.on_progress) options.on_progress(std::ssize(result.outcomes), std::ssize(subjects));
  }
  return result;
}

}  // namespace radiance::selftest
