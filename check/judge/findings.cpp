#include "findings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "radiance/check/judge.hpp"
#include "radiance/core/structure.hpp"

namespace radiance {
namespace {

std::string wording(const Call& call, Operand operand, const std::string& kind, const Faults& faults) {
  const std::string elements = fmt::format("{} element{}", faults.count, faults.count == 1 ? "" : "s");
  if (kind == "bits") return elements + " that must be copied or kept have other bits";
  if (const Usage usage = writes_of(call, operand); kind == usage.finding) return elements + " " + usage.breach;
  return elements + " outside the accepted range";
}

// Rows, tiles and whole groups are judged apart. The finest level that failed says best where the fault is.
std::optional<Finding> noise_finding(const Call& call, Operand operand, const Comparison& compared) {
  for (const std::string level : {"row", "tile", "group"}) {
    const auto found = compared.faults.find("noise-" + level);
    if (found == compared.faults.end()) continue;
    const Faults& faults = found->second;
    Finding finding{"noise",      call.op()[operand].name,       "", Basis::statistical, faults.count,
                    faults.worst, Grid::empty_map(call, operand)};
    finding.map.cells = faults.cells;
    const std::string place = describe_place(call, operand, faults.worst.index);
    finding.summary = fmt::format("the error of the {} {} {} is {}", level == "group" ? "whole head" : level,
                                  level == "group" ? "that starts at" : "that holds", place, faults.detail);
    finding.worst->place = place;
    if (level == "group") finding.worst.reset();
    return finding;
  }
  return std::nullopt;
}

}  // namespace

std::string_view name(Status status) {
  constexpr std::array<std::string_view, 7> names{"pass",     "fail",       "crashed", "inconclusive",
                                                  "declined", "unreadable", "coarse"};
  return names[static_cast<std::size_t>(status)];
}

std::string_view name(Basis basis) {
  constexpr std::array<std::string_view, 3> names{"exact", "proven", "statistical"};
  return names[static_cast<std::size_t>(basis)];
}

void Verdict::add(Finding finding) {
  basis = findings.empty() ? finding.basis : std::min(basis, finding.basis);
  if (status != Status::crashed) status = finding.kind == "crash" ? Status::crashed : Status::fail;
  margin = 0;
  accept.clear();
  findings.push_back(std::move(finding));
}

std::string describe_place(const Call& call, Operand operand, const Shape& index) {
  std::vector<std::string> parts;
  for (std::size_t place = 0; place < index.size(); ++place) {
    const Axis axis = call.form(operand).axes[place];
    const AxisSpec& spec = call.op()[axis];
    const std::string text = spec.owner != nullptr ? spec.owner->describe(call, operand, axis, index[place]) : "";
    parts.push_back(text.empty() ? fmt::format("{} {}", spec.item, index[place]) : text);
  }
  return parts.empty() ? "the only element" : join(parts, ", ");
}

OutputSummary summarise(const std::string& operand, const Comparison& compared, Index checked) {
  const Screen& screen = compared.screen;
  return {.operand = operand,
          .checked = checked,
          .misrounded = static_cast<Index>(screen.misrounded),
          .unbounded = static_cast<Index>(screen.unbounded),
          .ulps = screen.ulps,
          .relative_l2 = screen.error_squares == 0 ? 0 : std::sqrt(screen.error_squares / screen.reference_squares),
          .margin = std::max(0.0, 1 - std::max(screen.radius_used, compared.noise_used))};
}

std::vector<Finding> findings_of(const Call& call, Operand operand, const Comparison& compared) {
  std::vector<Finding> findings;
  if (std::optional<Finding> noise = noise_finding(call, operand, compared)) findings.push_back(std::move(*noise));
  for (const auto& [kind, faults] : compared.faults) {
    if (kind.starts_with("noise")) continue;
    Finding& finding =
        findings.emplace_back(Finding{kind, call.op()[operand].name, wording(call, operand, kind, faults), faults.basis,
                                      faults.count, faults.worst, Grid::empty_map(call, operand)});
    if (kind == "value" && compared.screen.inexact + compared.screen.unbounded == 0) finding.basis = Basis::exact;
    finding.worst->place = describe_place(call, operand, faults.worst.index);
    finding.map.cells = faults.cells;
  }
  return findings;
}

}  // namespace radiance
