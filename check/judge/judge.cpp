#include "radiance/check/judge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "accept.hpp"
#include "cause.hpp"
#include "detail.hpp"
#include "findings.hpp"
#include "inconclusive.hpp"
#include "recipe_search.hpp"
#include "unmentioned.hpp"

namespace radiance {
namespace {

bool holds_only_bf16(const Tensor& tensor) {
  bool only_bf16 = tensor.format == Format::f32 && tensor.size() >= 8;
  bool any = false;
  for_each_row(only_bf16 ? tensor.shape : Shape{0}, [&](const Shape& index) {
    for (Index column = 0; only_bf16 && column < tensor.shape.back(); ++column) {
      const std::uint64_t bits = load_bits(tensor.address(index) + column * tensor.strides.back() * 4, 4);
      only_bf16 = (bits & 0xFFFF) == 0;
      any |= bits != 0;
    }
  });
  return only_bf16 && any;
}

void note_odd_outputs(const Call& call, Verdict& verdict) {
  for (const Finding& finding : verdict.findings) {
    if (finding.kind != "value" && finding.kind != "noise") continue;
    const Tensor& output = call.capture().outputs.at(finding.operand);
    const auto before = call.capture().inputs.find(finding.operand);
    if (before != call.capture().inputs.end() && before->second.format == output.format &&
        same_bits(before->second, output)) {
      verdict.notes.push_back(
          fmt::format("{} is as it was before the call, so the kernel neither wrote nor returned it", finding.operand));
      continue;
    }
    if (!holds_only_bf16(output)) continue;
    verdict.notes.push_back(
        fmt::format("{} is f32, but its every value is a bf16. If it was widened for saving, give it the dtype bf16; "
                    "if not, it passed through bf16",
                    finding.operand));
  }
}

}  // namespace

Verdict judge(const Call& call, const JudgeOptions& options) {
  const Op& op = call.op();
  Trials trials(call, options);
  const Fit fit = best_fit(trials);
  Comparator& comparator = *fit.comparator;
  const bool values_fit = fit.holds();
  Verdict verdict{.recipe = fit.recipe.text()};
  Basis weakest = Basis::exact;
  for (const Operand operand : outputs_of(call)) {
    const Index checked = comparator[operand].covered;
    check_unmentioned(call, operand, comparator, verdict);
    if (!comparator.covers(operand)) {
      throw std::logic_error(fmt::format("the reference of {} gives some elements of {} twice, and others never",
                                         op.name, op[operand].name));
    }
    const OutputSummary& summary =
        verdict.outputs.emplace_back(summarise(op[operand].name, comparator[operand], checked));
    for (Finding& finding : findings_of(call, operand, comparator[operand])) verdict.add(std::move(finding));
    if (options.max_ulp && summary.ulps > static_cast<double>(*options.max_ulp)) {
      verdict.add({"ulp-limit", summary.operand,
                   fmt::format("an element is {} ULPs from the correctly rounded value; the limit is {}", summary.ulps,
                               *options.max_ulp)});
    }
    if (summary.unbounded > 0) {
      verdict.notes.push_back(fmt::format(
          "{} elements of {} have no bound: their inputs are not finite, f32 may overflow, or a tie leaves them open",
          summary.unbounded, summary.operand));
    }
    verdict.margin = std::min(verdict.margin, summary.margin);
    weakest = std::max(weakest, comparator[operand].basis);
  }
  if (options.detail) add_detail(call, fit.recipe, verdict);
  for (const Finding& finding : fit.whole_tensor) verdict.add(finding);
  if (!values_fit) find_cause(trials, fit, verdict);
  // Where few elements are wrong, the count of misrounded ones decides, and a first pass only estimates that.
  const auto has_few_wrong = [&](const OutputSummary& output) { return 100 * comparator.wrong() < output.checked; };
  if (verdict.status == Status::coarse && options.first_passes && std::ranges::any_of(verdict.outputs, has_few_wrong)) {
    JudgeOptions exact = options;
    exact.first_passes = false;
    return judge(call, exact);
  }
  if (verdict.status == Status::coarse && accepts_coarse(op, options.accept)) {
    verdict.status = Status::pass;
    verdict.recipe = fit.recipe.with(step::coarse).text();
    verdict.findings.clear();
    verdict.accept.clear();
    weakest = Basis::statistical;
  }
  if (verdict.is_wrong()) {
    note_odd_outputs(call, verdict);
    return verdict;
  }
  verdict.basis = weakest;
  for (std::string& reason : why_inconclusive(call, comparator)) {
    verdict.status = Status::inconclusive;
    verdict.notes.push_back(std::move(reason));
  }
  return verdict;
}

}  // namespace radiance
