#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "radiance/check/report.hpp"

namespace radiance {
namespace {

std::string number(double value, Format format) {
  return fmt::format("{:.{}g}", value, info(format).bytes > 2 ? 9 : 6);
}

std::string element_text(const Element& element) {
  const auto show = [&](double value) { return number(value, element.format); };
  const std::string range = element.low == element.high || element.low != element.low
                                ? show(element.low)
                                : fmt::format("[{}, {}]", show(element.low), show(element.high));
  const std::string distance =
      element.ulps ? fmt::format("{} ULP{} from", *element.ulps, *element.ulps == 1 ? "" : "s") : "against";
  return fmt::format("    worst: {}\n    value {} (0x{:0{}x}), accepted {}, {} the reference {:.9g}\n", element.place,
                     show(element.value()), element.bits, 2 * info(element.format).bytes, range, distance,
                     element.expected);
}

// # is a cell that is mostly wrong, + one that is partly wrong.
std::string map_text(const CellMap& map) {
  if (map.cells.size() < 2) return "";
  const Index per_line = ceil_div(map.rows, 16);
  const auto first = [](Index cell, Index cells, Index extent) {
    return ceil_div(std::min(cell, cells) * extent, cells);
  };
  std::string text = fmt::format("    bad cells, by {} (down) and {} (0 to {} across):\n", map.row_label,
                                 map.column_label, map.column_extent - 1);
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

std::string details(const Verdict& verdict) {
  std::string text;
  for (const Finding& finding : verdict.findings) {
    const std::string operand = finding.operand.empty() ? "" : finding.operand + ": ";
    // A traceback keeps its lines.
    std::vector<std::string> lines = split(finding.summary, "\n");
    std::ranges::transform(lines, lines.begin(), printable);
    text += fmt::format("  {}{}\n", operand, join(lines, "\n    "));
    if (finding.worst) text += element_text(*finding.worst);
    text += map_text(finding.map);
    const auto output = std::ranges::find(verdict.outputs, finding.operand, &OutputSummary::operand);
    if (output != verdict.outputs.end() && output->relative_l2 > 0)
      text += fmt::format("    relative L2 error {:.3g}\n", output->relative_l2);
  }
  for (const std::string& note : verdict.notes) text += fmt::format("  note: {}\n", printable(note));
  return text;
}

std::string headline(const Result& result) {
  const Verdict& verdict = result.verdict;
  std::string status(name(verdict.status));
  if (verdict.status != Status::pass)
    std::ranges::transform(status, status.begin(), [](char letter) { return static_cast<char>(letter - 'a' + 'A'); });
  std::string line = status;
  if (!result.kernel.empty()) line += " " + printable(result.kernel);
  if (result.recorded) line += " " + printable(result.subject);
  if (verdict.recipe.empty()) return line + "\n";
  const std::string margin =
      verdict.status == Status::pass ? fmt::format(", margin {:.0f}%", 100 * verdict.margin) : "";
  return fmt::format("{} ({}, recipe {}{})\n", line, name(verdict.basis), verdict.recipe, margin);
}

std::string totals(const Report& report) {
  std::string text = fmt::format("{} passed, {} failed", report.count(Status::pass),
                                 report.count(Status::fail) + report.count(Status::crashed));
  for (const Status status : {Status::inconclusive, Status::declined, Status::unreadable}) {
    if (report.count(status) > 0) text += fmt::format(", {} {}", report.count(status), name(status));
  }
  return text;
}

// One line for all generated cases of a kernel, then those that showed nothing.
std::string kernel_text(const Report& cases) {
  double margin = 1;
  std::set<std::string> bases;
  std::map<std::string, Index> declines;
  std::string open;
  for (const Result& result : cases.results) {
    const Verdict& verdict = result.verdict;
    if (verdict.status == Status::pass) {
      margin = std::min(margin, verdict.margin);
      bases.emplace(name(verdict.basis));
    }
    if (verdict.status == Status::declined) ++declines[verdict.notes.empty() ? "" : verdict.notes.front()];
    if (verdict.status == Status::inconclusive) open += fmt::format("    inconclusive: {}\n", result.subject);
  }
  for (const auto& [reason, count] : declines) open += fmt::format("    declined {}: {}\n", count, printable(reason));
  const std::string passes = bases.empty() ? ""
                                           : fmt::format(" ({}; least margin {:.0f}%)",
                                                         join({bases.begin(), bases.end()}, ", "), 100 * margin);
  const char* const status = cases.exit_code() == 0 ? "pass" : cases.exit_code() == 1 ? "FAIL" : "NONE";
  return fmt::format("{} {:<34} {}{}\n{}", status, printable(cases.results.front().kernel), totals(cases), passes,
                     open);
}

}  // namespace

std::string to_text(const Result& result) {
  const bool shows_shrunk = result.shrunk && result.shrunk->verdict.is_wrong();
  std::string text = headline(result);
  if (!result.recorded) text += fmt::format("  case: {}\n", result.subject);
  text += details(result.verdict);
  if (shows_shrunk && result.shrunk->line != result.subject) {
    text += fmt::format("  shrunk: {}\n", result.shrunk->line);
    const Finding& finding = result.shrunk->verdict.findings.front();
    if (finding.worst) text += element_text(*finding.worst);
  }
  if (!result.rerun.empty()) text += fmt::format("  rerun: {}\n", printable(result.rerun));
  return text;
}

std::string to_text(const Report& report) {
  std::string failures;
  std::string lines;
  std::vector<Report> by_kernel;
  for (const Result& result : report.results) {
    const bool is_repeat = !result.recorded && !result.shrunk && !by_kernel.empty() &&
                           by_kernel.back().exit_code() == 1 &&
                           by_kernel.back().results.front().kernel == result.kernel;
    if (result.verdict.is_wrong()) {
      failures +=
          is_repeat ? fmt::format("{}  case: {}\n\n", headline(result), result.subject) : to_text(result) + "\n";
    } else if (result.recorded) {
      lines += to_text(result);
    }
    if (result.recorded) continue;
    if (by_kernel.empty() || by_kernel.back().results.front().kernel != result.kernel) by_kernel.emplace_back();
    by_kernel.back().results.push_back(result);
  }
  for (const Report& cases : by_kernel) lines += kernel_text(cases);
  return fmt::format("{}{}{}{}\n", failures, lines, totals(report),
                     report.device.empty() ? "" : " on " + printable(report.device));
}

}  // namespace radiance
