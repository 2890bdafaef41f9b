#include "unmentioned.hpp"

#include <fmt/core.h>

namespace radiance {

void check_unmentioned(const Call& call, Operand operand, Comparator& comparator, Verdict& verdict) {
  const OperandSpec& spec = call.op()[operand];
  const Tensor& output = *call.output(operand);
  const Tensor* const before = call.input(operand);
  if (spec.is_pool()) {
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

}  // namespace radiance
