#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "digest.hpp"
#include "unseen.hpp"

namespace radiance {
namespace {

// An inconclusive recorded call makes the exit code 3, so it must not look harmless to a CI server.
std::string_view element_of(const Result& result) {
  const Status status = result.verdict.status;
  if (status == Status::pass) return "";
  if (result.verdict.is_wrong()) return "failure";
  return status == Status::unreadable || (status == Status::inconclusive && result.recorded) ? "error" : "skipped";
}

std::string message_of(const Verdict& verdict) {
  if (verdict.findings.empty()) return verdict.notes.empty() ? std::string(name(verdict.status)) : verdict.notes.back();
  const Finding& finding = verdict.findings.front();
  return finding.operand.empty() ? finding.summary : finding.operand + ": " + finding.summary;
}

std::string output(std::vector<std::string> lines) {
  std::ranges::transform(lines, lines.begin(), markup);
  return lines.empty() ? "" : fmt::format("    <system-out>{}</system-out>\n", join(lines, "\n"));
}

std::string test_case(const std::string& suite, const Result& result) {
  const std::string start =
      fmt::format(R"(    <testcase classname="{}" name="{}")", markup(suite), markup(result.subject));
  const std::string_view element = element_of(result);
  if (element.empty() && result.verdict.notes.empty()) return start + "/>\n";
  if (element.empty()) return start + ">\n  " + output(result.verdict.notes) + "    </testcase>\n";
  const std::string type = element == "skipped" ? "" : fmt::format(R"( type="{}")", name(result.verdict.status));
  std::string message = message_of(result.verdict);
  if (result.verdict.status == Status::coarse)
    message = fmt::format("{}, which {} lets pass; {}", describe_coarse(std::vector{&result}),
                          accept_flags({result.verdict.accept}), message);
  return fmt::format("{0}>\n      <{1}{2} message=\"{3}\">{4}</{1}>\n    </testcase>\n", start, element, type,
                     markup(message), markup_lines(to_text(result)));
}

using ElementCounts = std::map<std::string_view, Index>;

std::string attributes(const std::string& name, ElementCounts counts) {
  return fmt::format(R"(name="{}" tests="{}" failures="{}" errors="{}" skipped="{}")", markup(name),
                     counts[""] + counts["failure"] + counts["error"] + counts["skipped"], counts["failure"],
                     counts["error"], counts["skipped"]);
}

std::string suite(const std::string& name, const ElementCounts& counts, const std::string& content) {
  return fmt::format("  <testsuite {}>\n{}  </testsuite>\n", attributes(name, counts), content);
}

}  // namespace

std::string to_junit(const Report& report) {
  std::string suites;
  ElementCounts overall;
  // The root takes no text, so the notes on the whole go with the first suite.
  std::vector<std::string> notes = report.notes;
  if (report.not_seen) notes.push_back(describe_unseen(report));
  for (const Group& group : groups_of(report)) {
    std::string cases;
    ElementCounts counts;
    for (const Result* result : group.results) {
      cases += test_case(group.name, *result);
      ++counts[element_of(*result)];
      ++overall[element_of(*result)];
    }
    for (const std::string& note : notes_of_passes(group)) notes.push_back("note on " + note);
    for (const std::string& gap : coverage_gaps(report, group.name)) notes.push_back("not covered: " + gap);
    suites += suite(group.name, counts, cases + output(std::exchange(notes, {})));
  }
  // A CI server shows what was skipped, and hides the output of a pass.
  std::vector<std::string> lines = unchecked_lines(report);
  if (report.not_seen && !report.not_seen->empty()) lines.push_back(describe_unseen(report));
  if (!lines.empty()) {
    std::string cases;
    for (const std::string& line : lines)
      cases += test_case("unchecked",
                         {.subject = line, .recorded = true, .verdict = {.status = Status::declined, .notes = {line}}});
    suites += suite("unchecked", {{"skipped", std::ssize(lines)}}, cases);
    overall["skipped"] += std::ssize(lines);
  }
  if (report.exit_code() == 3 && (overall["error"] == 0 || report.is_cut_short)) {
    notes = report.notes;
    notes.push_back(join(report.shortfalls(), "; "));
    const Result shortfall{.subject = "everything was checked",
                           .recorded = true,
                           .verdict = {.status = Status::inconclusive, .notes = notes}};
    suites += suite("radiance-diff", {{"error", 1}}, test_case("radiance-diff", shortfall));
    ++overall["error"];
  }
  return fmt::format("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {}>\n{}</testsuites>\n",
                     attributes("radiance-diff", overall), suites);
}

}  // namespace radiance
