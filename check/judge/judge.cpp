#include "radiance/check/judge.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "detail.hpp"
#include "findings.hpp"
#include "recipe_search.hpp"

namespace radiance {
namespace {

// What no reference mentions: pad rows follow their policy, and unselected slots keep their bits.
void check_the_rest(const Call& call, Operand operand, Comparator& comparator, Verdict& verdict) {
  const OperandSpec& spec = call.op()[operand];
  const Tensor& output = *call.output(operand);
  const Tensor* const before = call.input(operand);
  if (spec.direction == Direction::state) {
    const std::set<Index> claimed = comparator[operand].claimed_slots;
    for (Index slot = 0; slot < output.shape[0]; ++slot) {
      if (!claimed.contains(slot)) comparator.compare_leading("other-slot", operand, {slot, 1}, *before);
    }
    const auto rest = call.capture().pool_rests.find(spec.name);
    if (rest != call.capture().pool_rests.end() && rest->second.checksum_before != rest->second.checksum_after) {
      verdict.add({"other-slot", spec.name,
                   "the checksum of the slots that were not captured changed, so one of them was written"});
    }
  } else if (call.op().leading_kind(spec) == AxisKind::tokens) {
    const std::string policy = call.param_or("pad_rows", "free");
    const std::vector<Span> spans = call.batch().pad_rows(output.shape[0]);
    const bool is_unchecked = policy == "untouched" && before == nullptr;
    if (is_unchecked && !spans.empty()) {
      verdict.notes.push_back(
          fmt::format("pad_rows=untouched is unchecked, since the capture has no inputs/{}", spec.name));
    }
    std::array<std::byte, 8> zero{};
    const Tensor zeros{output.format, output.shape, Shape(output.rank(), 0), zero.data()};
    for (const Span span : spans) {
      if (policy == "free" || is_unchecked) {
        comparator.skip_leading(operand, span);
      } else {
        comparator.compare_leading("pad-row", operand, span, policy == "zero" ? zeros : *before);
      }
    }
  }
  if (comparator[operand].covered != output.size()) {
    throw std::logic_error(fmt::format("the reference of {} covers {} of the {} elements of {}", call.op().name,
                                       comparator[operand].covered, output.size(), spec.name));
  }
}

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

void note_widened_tensors(const Call& call, Verdict& verdict) {
  for (const Finding& finding : verdict.findings) {
    if (finding.kind != "value" && finding.kind != "noise") continue;
    if (!holds_only_bf16(call.capture().outputs.at(finding.operand))) continue;
    verdict.notes.push_back(
        fmt::format("{} is f32, but its every value is a bf16. If it was widened for saving, give it the dtype bf16; "
                    "if not, it passed through bf16",
                    finding.operand));
  }
}

}  // namespace

Verdict judge(const Call& call, const JudgeOptions& options) {
  const Op& op = call.op();
  const Fit fit = best_fit(call, options);
  Comparator& comparator = *fit.comparator;
  const bool values_fit = fit.holds();
  Verdict verdict{.recipe = fit.recipe.text()};
  comparator.start_locating();
  double telling = 0;
  Basis weakest = Basis::exact;
  for (const Operand operand : outputs_of(op)) {
    const Index checked = comparator[operand].covered;
    check_the_rest(call, operand, comparator, verdict);
    const OutputSummary& summary =
        verdict.outputs.emplace_back(summarise(op[operand].name, comparator[operand], checked));
    for (Finding& finding : findings_of(call, operand, comparator[operand])) verdict.add(std::move(finding));
    if (options.max_ulp && summary.ulps > static_cast<double>(*options.max_ulp)) {
      verdict.add({"ulp-limit", summary.operand,
                   fmt::format("an element is {} ULPs from the correctly rounded value; the limit is {}", summary.ulps,
                               *options.max_ulp)});
    }
    if (summary.unbounded > 0) {
      verdict.notes.push_back(
          fmt::format("{} elements of {} have no bound: their inputs are not finite, or f32 may overflow",
                      summary.unbounded, summary.operand));
    }
    verdict.margin = std::min(verdict.margin, summary.margin);
    weakest = std::max(weakest, comparator[operand].basis);
    telling += comparator[operand].screen.telling;
  }
  if (options.detail) add_detail(call, fit.recipe, verdict);
  for (const Finding& finding : fit.whole_tensor) verdict.add(finding);
  if (verdict.is_wrong()) {
    if (options.explain && !values_fit) explain_by_recipe(call, fit.recipe, options, verdict);
    note_widened_tensors(call, verdict);
    return verdict;
  }
  verdict.basis = weakest;
  if (telling == 0) {
    verdict.status = Status::inconclusive;
    verdict.notes.emplace_back("zeros in place of the outputs would pass too");
  }
  return verdict;
}

}  // namespace radiance
