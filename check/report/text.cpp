#include <fmt/format.h>

#include <algorithm>

#include "digest.hpp"
#include "radiance/check/call_order.hpp"
#include "unseen.hpp"

namespace radiance {
namespace {

// How much a terminal gets. The other reports list every result.
constexpr Index most_files_listed = 64;
constexpr Index most_gaps_listed = 8;
constexpr Index most_unseen_listed = 12;
constexpr Index most_notes_of_passes_listed = 5;
constexpr Index most_inconclusive_cases_listed = 5;

std::string element_text(const Element& element) {
  return fmt::format("    worst: {}\n    {}\n", printable(element.place), describe_value(element));
}

// # is a cell that is mostly wrong, + one that is partly wrong.
std::string map_text(const CellMap& map) {
  if (map.cells.size() < 2) return "";
  const Index per_line = ceil_div(map.rows, 16);
  const auto first = [](Index cell, Index cells, Index extent) {
    return ceil_div(std::min(cell, cells) * extent, cells);
  };
  const std::string across = map.column_label.empty() ? ""
                                                      : fmt::format(" and {} (0 to {} across)",
                                                                    printable(map.column_label), map.column_extent - 1);
  std::string text = fmt::format("    bad cells, by {} (down){}:\n", printable(map.row_label), across);
  for (Index top = 0; top < map.rows; top += per_line) {
    const Index height = first(top + per_line, map.rows, map.row_extent) - first(top, map.rows, map.row_extent);
    text += fmt::format("    {:>6} ", first(top, map.rows, map.row_extent));
    for (Index column = 0; column < map.columns; ++column) {
      double bad = 0;
      for (Index row = top; row < std::min(top + per_line, map.rows); ++row)
        bad += map.cells[row * map.columns + column];
      const Index width =
          first(column + 1, map.columns, map.column_extent) - first(column, map.columns, map.column_extent);
      text += bad == 0 ? '.' : 2 * bad > static_cast<double>(height * width) ? '#' : '+';
    }
    text += '\n';
  }
  return text;
}

std::string difference_text(const Difference& difference) {
  if (difference.differing == 0) return "";
  std::string text;
  if (difference.first) text += "    first: " + printable(describe_pair(*difference.first, difference.format)) + "\n";
  if (difference.worst && (!difference.first || difference.first->index != difference.worst->index))
    text += "    worst: " + printable(describe_pair(*difference.worst, difference.format)) + "\n";
  std::vector<std::string> figures;
  for (const auto& [label, value] : figures_of(difference)) figures.push_back(label + " " + value);
  std::vector<std::string> buckets;
  for (std::size_t bucket = 0; bucket < difference.ulp_histogram.size(); ++bucket) {
    const Index count = difference.ulp_histogram[bucket];
    if (count > 0) buckets.push_back(fmt::format("{}: {}", ulp_bucket(bucket), count));
  }
  if (difference.nan_mismatches > 0) buckets.push_back(fmt::format("NaN: {}", difference.nan_mismatches));
  return fmt::format("{}    {}\n    ULP histogram  {}\n", text, join(figures, ", "), join(buckets, "  "));
}

std::string details(const Result& result) {
  const Verdict& verdict = result.verdict;
  std::string text;
  for (const Finding& finding : verdict.findings) {
    const std::string operand = finding.operand.empty() ? "" : printable(finding.operand) + ": ";
    // A traceback keeps its lines.
    std::vector<std::string> lines = split(finding.summary, "\n");
    std::ranges::transform(lines, lines.begin(), printable);
    text += fmt::format("  {}{}\n", operand, join(lines, "\n    "));
    if (finding.worst) text += element_text(*finding.worst);
    text += map_text(finding.map);
    const auto output = std::ranges::find(verdict.outputs, finding.operand, &OutputSummary::operand);
    if (output != verdict.outputs.end() && output->relative_l2 > 0)
      text += fmt::format("    relative L2 error {:.3g}\n", output->relative_l2);
    const auto difference = std::ranges::find(result.differences, finding.operand, &Difference::name);
    if (difference != result.differences.end()) text += difference_text(*difference);
  }
  for (const Difference& difference : result.differences) {
    if (!difference.matches() || difference.differing == 0) continue;
    text += fmt::format("  {}{}{} of {} elements differ, within the limit\n{}", printable(difference.name),
                        difference.name.empty() ? "" : ": ", difference.differing, difference.compared,
                        difference_text(difference));
  }
  if (!result.bad_input.empty() && result.other.empty())
    text += fmt::format("  bad input arrived: {}\n", printable(result.bad_input));
  for (const std::string& note : verdict.notes) text += fmt::format("  note: {}\n", printable(note));
  return text;
}

std::string headline(const Result& result) {
  const Verdict& verdict = result.verdict;
  std::string line = status_word(result);
  if (!result.kernel.empty()) line += " " + result.kernel;
  if (result.recorded) line += " " + result.subject;
  if (!result.other.empty()) line += " against " + result.other;
  if (const std::string moment = describe_order(result.meta); !moment.empty()) line += " [" + moment + "]";
  if (!verdict.recipe.empty()) {
    const std::string margin =
        verdict.status == Status::pass ? fmt::format(", margin {:.0f}%", 100 * verdict.margin) : "";
    line += fmt::format(" ({}, recipe {}{})", name(verdict.basis), verdict.recipe, margin);
  }
  return printable(line) + "\n";
}

std::string lead_text(const Lead& lead) {
  std::string text = printable(lead.title) + "\n";
  if (!lead.where.empty()) text += "  where: " + printable(lead.where) + "\n";
  text += "  cause: " + printable(lead.cause) + "\n";
  if (!lead.source.empty()) text += "  source: " + printable(lead.source) + "\n";
  if (!lead.result->verdict.is_wrong()) text += "  file: " + printable(lead.result->subject) + "\n";
  if (lead.first_wrong != nullptr)
    text += "  the first wrong kernel comes later: " + printable(call_name(*lead.first_wrong)) + "\n";
  return text + "\n";
}

std::string brief_line(const Result& result) {
  if (result.other.empty() || describe_order(result.meta).empty()) return headline(result);
  const std::string cause = result.bad_input.empty() ? "" : ": the inputs already differed";
  return printable(status_word(result) + " " + call_name(result) + cause) + "\n";
}

// Results of one kind: the first in full, the next by their headline, and the rest by their number.
class Listing {
 public:
  Listing(std::string kind, Index full, Index brief) : kind_(std::move(kind)), full_(full), brief_(brief) {}

  void add(const Result& result) {
    if (count_ < full_) {
      text_ += to_text(result) + (result.verdict.is_wrong() ? "\n" : "");
    } else if (count_ < full_ + brief_) {
      text_ += brief_line(result);
    }
    ++count_;
  }

  std::string text() const {
    const Index rest = count_ - full_ - brief_;
    if (rest > 0)
      return fmt::format("{}... and {} more {}; --html, --json and --junit list them\n\n", text_, rest, kind_);
    return text_ + (count_ > full_ ? "\n" : "");
  }

 private:
  std::string kind_;
  Index full_;
  Index brief_;
  Index count_ = 0;
  std::string text_;
};

// A server repeats its fault at every step, so there the first few failures say it all.
std::string recorded_text(const Report& report, bool is_long) {
  const bool is_timeline =
      std::ranges::any_of(report.results, [](const Result& result) { return result.meta.contains("step"); });
  const Index shown = is_long ? 5 : most_files_listed;
  Listing wrong(is_comparison(report) ? "that differ" : "that failed",
                is_timeline ? 1
                : is_long   ? 3
                            : shown,
                is_long ? 8 : most_files_listed);
  // What is wrong must not be buried under what is only coarse.
  const bool has_worse = report.count(Status::fail) + report.count(Status::crashed) > 0;
  Listing coarse("that are coarse",
                 has_worse                ? 0
                 : is_timeline || is_long ? 1
                                          : shown,
                 is_long ? 5 : most_files_listed);
  Listing fed("that were given bad input", shown, 0);
  Listing unreadable("unreadable", is_long ? 20 : shown, 0);
  Listing open("that showed nothing", shown, 0);
  Listing passed("that passed", shown, 0);
  for (const Result& result : report.results) {
    if (!result.recorded) continue;
    if (result.verdict.is_broken()) {
      wrong.add(result);
    } else if (!result.bad_input.empty()) {
      fed.add(result);
    } else if (result.verdict.status == Status::coarse) {
      coarse.add(result);
    } else if (result.verdict.status == Status::unreadable) {
      unreadable.add(result);
    } else if (result.verdict.status != Status::pass) {
      open.add(result);
    } else if (!is_long) {
      passed.add(result);
    }
  }
  const std::string text = wrong.text() + fed.text() + coarse.text() + unreadable.text() + open.text() + passed.text();
  return is_long && !text.empty() && !text.ends_with("\n\n") ? text + "\n" : text;
}

// A kernel's first failure, and each that was shrunk, is told in full. Coarse cases are many, so the first of
// them stands for the rest, and only where nothing is worse.
std::string generated_failures(const Group& group) {
  std::string text;
  for (const Result* result : group.results) {
    const bool is_first_coarse = group.status() == Status::coarse && text.empty() && result->verdict.is_wrong();
    if (result->recorded || !(result->verdict.is_broken() || is_first_coarse)) continue;
    text += text.empty() || result->shrunk ? to_text(*result)
                                           : headline(*result) + "  case: " + printable(result->subject) + "\n";
    text += "\n";
  }
  return text;
}

std::string first_of(std::vector<std::string> items, Index most, std::string_view separator) {
  const Index rest = std::ssize(items) - most;
  if (rest > 1) {
    items.resize(most);
    items.push_back(fmt::format("and {} more", rest));
  }
  std::ranges::transform(items, items.begin(), printable);
  return join(items, separator);
}

std::string labelled_lines(const std::string& label, const std::vector<std::string>& lines, Index most) {
  std::string text;
  const Index shown = std::ssize(lines) - most > 1 ? most : std::ssize(lines);
  for (const std::string& line : std::span(lines).first(shown)) text += label + printable(line) + "\n";
  return shown < std::ssize(lines) ? text + fmt::format("      and {} more of those\n", std::ssize(lines) - shown)
                                   : text;
}

// One line for the whole group, then what its generated cases left open.
std::string group_text(const Report& report, const Group& group, bool comparison) {
  const std::string passes = group.bases.empty() || comparison
                                 ? ""
                                 : fmt::format(" ({}; least margin {:.0f}%)", basis_names(group), 100 * group.margin);
  const char* const status = group.status() == Status::pass     ? "pass"
                             : group.status() == Status::fail   ? "FAIL"
                             : group.status() == Status::coarse ? "COARSE"
                                                                : "NONE";
  std::string text =
      fmt::format("{} {:<34} {}{}\n", status, printable(group.name), totals(group.counts, comparison), passes);
  std::vector<std::string> open;
  std::map<std::string, Index> declines;
  for (const Result* result : group.results) {
    const Verdict& verdict = result->verdict;
    if (result->recorded) continue;
    if (verdict.status == Status::declined) ++declines[verdict.notes.empty() ? "" : verdict.notes.front()];
    if (verdict.status == Status::inconclusive) open.push_back(result->subject);
  }
  if (const std::string coarse = describe_coarse(group.results); !coarse.empty()) text += "    " + coarse + "\n";
  text += labelled_lines("    inconclusive: ", open, most_inconclusive_cases_listed);
  for (const auto& [reason, count] : declines) text += fmt::format("    declined {}: {}\n", count, printable(reason));
  text += labelled_lines("    note on ", notes_of_passes(group), most_notes_of_passes_listed);
  // A failure ends a kernel's run early, so its gaps say nothing.
  const std::vector<std::string> gaps = coverage_gaps(report, group.name);
  if (!gaps.empty() && group.status() == Status::pass)
    text += "    not covered: " + first_of(gaps, most_gaps_listed, "; ") + "\n";
  return text;
}

std::string coverage_text(const Report& report) {
  std::size_t features = 0;
  std::size_t gaps = 0;
  for (const auto& [kernel, counts] : report.coverage) {
    features += counts.size();
    gaps += coverage_gaps(report, kernel).size();
  }
  return features == 0 ? "" : fmt::format("coverage: passing cases had {} of {} features\n", features - gaps, features);
}

// The ANSI code for the word that a line starts with.
std::string_view colour_of(std::string_view word) {
  if (word == "COARSE") return "35";
  if (word == "pass" || word == "match") return "32";
  if (word == "FAIL" || word == "CRASHED" || word == "DIFFER" || word == "First") return "1;31";
  return contains({"NONE", "INCONCLUSIVE", "INCOMPLETE", "DECLINED", "UNREADABLE", "UNCHECKED"}, word) ? "33" : "";
}

}  // namespace

std::string to_text(const Result& result) {
  const bool shows_shrunk = result.shrunk && result.shrunk->verdict.is_wrong();
  std::string text = headline(result);
  if (!result.recorded) text += fmt::format("  case: {}\n", printable(result.subject));
  text += details(result);
  if (shows_shrunk && result.shrunk->line != result.subject) {
    text += fmt::format("  shrunk: {}\n", printable(result.shrunk->line));
    // The finding that shrinking kept.
    const std::vector<Finding>& findings = result.shrunk->verdict.findings;
    const auto kept = std::ranges::find(findings, result.verdict.findings.front().operand, &Finding::operand);
    const Finding& finding = kept != findings.end() ? *kept : findings.front();
    if (finding.worst) text += element_text(*finding.worst);
  }
  if (!result.rerun.empty()) text += fmt::format("  rerun: {}\n", printable(result.rerun));
  return text;
}

std::string to_text(const Report& report) {
  const bool comparison = is_comparison(report);
  const bool is_long =
      !report.unlisted.empty() || std::ranges::count(report.results, true, &Result::recorded) > most_files_listed;
  const std::optional<Lead> lead = lead_of(report);
  const std::vector<Group> groups = groups_of(report);
  std::string text = lead ? lead_text(*lead) : "";
  for (const Group& group : groups) text += generated_failures(group);
  text += recorded_text(report, is_long);
  for (const Group& group : groups) {
    if (is_long || !group.results.front()->recorded) text += group_text(report, group, comparison);
  }
  text += coverage_text(report);
  text += labelled_lines("note: ", report.notes, most_files_listed);
  if (report.not_seen) text += printable(describe_unseen(report, most_unseen_listed)) + "\n";
  text += labelled_lines("UNCHECKED ", unchecked_lines(report), most_files_listed);
  if (const std::string coarse = describe_coarse(report); !coarse.empty())
    text += fmt::format("COARSE in all: {}. To let that pass, add {}\n", coarse,
                        printable(accept_flags(report.to_accept())));
  if (report.exit_code() == 3) text += labelled_lines("INCOMPLETE because ", report.shortfalls(), most_files_listed);
  // The end is what stays on the screen.
  if (lead && std::ranges::count(text, '\n') > 30) text += printable(lead->title) + "\n";
  return fmt::format("{}{}{}\n", text, totals(counts_of(report), comparison),
                     report.device.empty() ? "" : " on " + printable(report.device));
}

std::string coloured(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    const std::string_view word = line.substr(0, line.find(' '));
    const std::string_view colour = colour_of(word);
    const std::size_t length = word == "First" ? line.size() : word.size();
    if (!colour.empty()) result += fmt::format("\x1b[{}m{}\x1b[0m", colour, line.substr(0, length));
    result += text.substr(0, line.size() + 1).substr(colour.empty() ? 0 : length);
    text.remove_prefix(std::min(text.size(), line.size() + 1));
  }
  return result;
}

}  // namespace radiance
