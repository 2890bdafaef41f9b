#include <fmt/core.h>

#include "digest.hpp"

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

std::string test_case(const std::string& suite, const Result& result) {
  const std::string start =
      fmt::format(R"(    <testcase classname="{}" name="{}")", markup(suite), markup(result.subject));
  const std::string_view element = element_of(result);
  if (element.empty()) return start + "/>\n";
  const std::string type = element == "skipped" ? "" : fmt::format(R"( type="{}")", name(result.verdict.status));
  return fmt::format("{0}>\n      <{1}{2} message=\"{3}\">{4}</{1}>\n    </testcase>\n", start, element, type,
                     markup(message_of(result.verdict)), markup_lines(to_text(result)));
}

using ElementCounts = std::map<std::string_view, Index>;

std::string attributes(const std::string& name, ElementCounts counts) {
  return fmt::format(R"(name="{}" tests="{}" failures="{}" errors="{}" skipped="{}")", markup(name),
                     counts[""] + counts["failure"] + counts["error"] + counts["skipped"], counts["failure"],
                     counts["error"], counts["skipped"]);
}

}  // namespace

std::string to_junit(const Report& report) {
  std::string suites;
  ElementCounts overall;
  for (const Group& group : groups_of(report)) {
    std::string cases;
    ElementCounts counts;
    for (const Result* result : group.results) {
      cases += test_case(group.name, *result);
      ++counts[element_of(*result)];
      ++overall[element_of(*result)];
    }
    suites += fmt::format("  <testsuite {}>\n{}  </testsuite>\n", attributes(group.name, counts), cases);
  }
  if (report.exit_code() == 3 && overall["error"] == 0) {
    const Result nothing{.subject = "something was shown",
                         .recorded = true,
                         .verdict = {.status = Status::inconclusive, .notes = {"no case passed or failed"}}};
    suites += fmt::format("  <testsuite {}>\n{}  </testsuite>\n", attributes("radiance-diff", {{"error", 1}}),
                          test_case("radiance-diff", nothing));
    ++overall["error"];
  }
  return fmt::format("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {}>\n{}</testsuites>\n",
                     attributes("radiance-diff", overall), suites);
}

}  // namespace radiance
