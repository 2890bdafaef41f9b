// The score as text, as JSON and as a report.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "radiance/selftest/score.hpp"

namespace radiance::selftest {
namespace {

struct Totals {
  Index faults = 0;
  Index caught = 0;
  Index blind_spots = 0;
  Index fault_runs = 0;
  Index catches = 0;
  Index most_cases = 0;  ///< That a fault took to catch.
  Index controls = 0;
  Index false_alarms = 0;
  Index control_cases = 0;
  Index inconclusive = 0;
  Index caught_by_tolerance = 0;
  Index tolerance_false_alarms = 0;

  void add(const Outcome& outcome) {
    const Index fails_tolerance = outcome.fails_tolerance.value_or(false) ? 1 : 0;
    if (outcome.kind) {
      ++faults;
      blind_spots += outcome.is_blind_spot ? 1 : 0;
      fault_runs += outcome.runs;
      catches += outcome.catches;
      caught += outcome.is_caught() ? 1 : 0;
      if (outcome.is_caught()) most_cases = std::max(most_cases, outcome.longest_run);
      caught_by_tolerance += fails_tolerance;
      return;
    }
    ++controls;
    false_alarms += outcome.is_false_alarm() ? 1 : 0;
    control_cases += outcome.cases;
    inconclusive += outcome.inconclusive;
    tolerance_false_alarms += fails_tolerance;
  }
};
using Groups = std::map<std::string_view, Totals>;

struct Summary {
  Totals all, pairs;
  Groups kinds, incidents, ops;
  bool has_tolerance = false;

  explicit Summary(const Score& score) {
    for (const Outcome& outcome : score.outcomes) {
      all.add(outcome);
      if (outcome.is_pair()) pairs.add(outcome);
      ops[outcome.op].add(outcome);
      if (outcome.kind) kinds[name(*outcome.kind)].add(outcome);
      if (outcome.incident) incidents[name(*outcome.incident)].add(outcome);
      has_tolerance |= outcome.fails_tolerance.has_value();
    }
  }
};

std::string verdict_on(const Outcome& outcome) {
  if (outcome.is_caught()) {
    const Finding& finding = outcome.failures.front().verdict.findings.front();
    return fmt::format("caught by case {} ({}{}{})", outcome.longest_run, finding.kind,
                       finding.operand.empty() ? "" : " ", finding.operand);
  }
  if (outcome.kind) {
    const Index accidents = std::ssize(outcome.failures) - outcome.catches;
    return fmt::format("MISSED in {} of {} runs{}{}", outcome.runs - outcome.catches, outcome.runs,
                       accidents > 0 ? fmt::format("; {} failed, but not with {}", accidents, outcome.expected) : "",
                       outcome.is_blind_spot ? " (a known blind spot)" : "");
  }
  if (outcome.is_false_alarm())
    return fmt::format("FALSE ALARM in {} of {} runs", std::ssize(outcome.failures), outcome.runs);
  return fmt::format("{} {} of {} cases", outcome.passed > 0 ? "passed" : "NOTHING SHOWN: passed", outcome.passed,
                     outcome.cases);
}

std::string table(std::string_view heading, const Groups& groups, bool has_tolerance, bool has_controls) {
  if (groups.empty()) return "";
  const auto line = [&](std::string_view label, const auto& faults, const auto& caught, const auto& most,
                        const auto& by_tolerance, const auto& controls, const auto& false_alarms) {
    return fmt::format("{:<28}{:>7}{:>8}{:>12}{}{}\n", label, faults, caught, most,
                       has_tolerance ? fmt::format("{:>9}", by_tolerance) : "",
                       has_controls ? fmt::format("{:>10}{:>14}", controls, false_alarms) : "");
  };
  std::string text = line(heading, "faults", "caught", "most cases", "by 1e-2", "variants", "false alarms");
  for (const auto& [label, t] : groups)
    text += line(label, t.faults, t.caught, t.most_cases, t.caught_by_tolerance, t.controls, t.false_alarms);
  return text + "\n";
}

std::string_view kind_of(const Outcome& outcome) { return outcome.kind ? name(*outcome.kind) : "legal"; }

}  // namespace

std::string to_text(const Score& score, bool lists_all) {
  const Summary summary(score);
  const Totals& all = summary.all;
  std::string text = fmt::format("Self-test on {}\n\n", printable(score.device));
  text += table("Kind", summary.kinds, summary.has_tolerance, false);
  text += table("Incident", summary.incidents, summary.has_tolerance, false);
  text += table("Op", summary.ops, summary.has_tolerance, true);
  std::string lines;
  for (const Outcome& outcome : score.outcomes) {
    if (outcome.is_as_expected() && !outcome.is_blind_spot && !lists_all) continue;
    lines += fmt::format("{:<10}{:<57} {}\n", kind_of(outcome), outcome.name, verdict_on(outcome));
    for (const Result& failure : outcome.failures) {
      if (!outcome.kind) lines += to_text(failure);
    }
  }
  if (!lines.empty()) text += lines + "\n";
  text += fmt::format(
      "Caught {} of {} planted faults. {} false alarms on {} legal variants, in {} cases, {} of them inconclusive.\n",
      all.caught, all.faults, all.false_alarms, all.controls, all.control_cases, all.inconclusive);
  const auto rate = [](const Totals& totals) {
    return fmt::format("{} of {} runs ({:.1f}%)", totals.catches, totals.fault_runs,
                       100 * static_cast<double>(totals.catches) / static_cast<double>(totals.fault_runs));
  };
  if (all.fault_runs > all.faults) text += fmt::format("Over all seeds, faults were caught in {}.\n", rate(all));
  if (summary.pairs.faults > 0)
    text += fmt::format("Generated faults that need two conditions were caught in {}.\n", rate(summary.pairs));
  if (summary.has_tolerance) {
    text += fmt::format(
        "Dense normal inputs with rtol = atol = 1e-2 catch {} of the faults, and fail {} of the variants.\n",
        all.caught_by_tolerance, all.tolerance_false_alarms);
  }
  return text;
}

std::string to_json(const Score& score) {
  using Json = nlohmann::ordered_json;
  const Summary summary(score);
  const auto counts = [&](const Totals& totals) {
    Json json{{"faults", totals.faults},
              {"caught", totals.caught},
              {"blind_spots", totals.blind_spots},
              {"fault_runs", totals.fault_runs},
              {"catches", totals.catches},
              {"controls", totals.controls},
              {"false_alarms", totals.false_alarms},
              {"control_cases", totals.control_cases},
              {"inconclusive", totals.inconclusive},
              {"most_cases_to_catch", totals.most_cases}};
    if (summary.has_tolerance)
      json["fixed_tolerance"] = {{"caught", totals.caught_by_tolerance},
                                 {"false_alarms", totals.tolerance_false_alarms}};
    return json;
  };
  Json json = counts(summary.all);
  json["ok"] = score.ok();
  json["device"] = score.device;
  for (const auto& [key, groups] :
       {std::pair{"kinds", &summary.kinds}, {"incidents", &summary.incidents}, {"ops", &summary.ops}}) {
    json[key] = Json::object();
    for (const auto& [label, totals] : *groups) json[key][label] = counts(totals);
  }
  for (const Outcome& outcome : score.outcomes) {
    Json& entry = json["kernels"].emplace_back(Json{{"name", outcome.name},
                                                    {"op", outcome.op},
                                                    {"kind", kind_of(outcome)},
                                                    {"as_expected", outcome.is_as_expected()},
                                                    {"verdict", verdict_on(outcome)},
                                                    {"cases", outcome.cases}});
    if (outcome.kind) entry["expected"] = outcome.expected;
    if (outcome.incident) entry["incident"] = name(*outcome.incident);
    if (!outcome.failures.empty()) entry["failing_case"] = outcome.failures.front().subject;
    if (outcome.fails_tolerance) entry["fails_fixed_tolerance"] = *outcome.fails_tolerance;
  }
  return json.dump(2) + "\n";
}

Report to_report(const Score& score) {
  Report report{score.device};
  for (const Outcome& outcome : score.outcomes) {
    Result& result = report.results.emplace_back(
        Result{outcome.op, outcome.name, !outcome.failures.empty() ? outcome.failures.front().subject : outcome.name});
    if (outcome.is_false_alarm()) result.verdict = outcome.failures.front().verdict;
    if (outcome.is_as_expected() || (outcome.is_pair() && score.ok())) {
      result.verdict.notes.push_back(verdict_on(outcome));
    } else {
      result.verdict.add({.kind = "selftest", .summary = verdict_on(outcome)});
    }
  }
  return report;
}

}  // namespace radiance::selftest
