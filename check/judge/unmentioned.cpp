#include "unmentioned.hpp"

#include <fmt/format.h>

#include "radiance/core/usage.hpp"

namespace radiance {

void check_unmentioned(const Call& call, Operand operand, Comparator& comparator, Verdict& verdict) {
  const OperandSpec& spec = call.op()[operand];
  const Tensor& output = *call.output(operand);
  const Tensor* const before = call.input(operand);
  const Usage usage = writes_of(call, operand);
  std::array<std::byte, 8> zero{};
  const Tensor zeros{output.format, output.shape, Shape(output.rank(), 0), zero.data()};
  for (const Span span : usage.spans(Use::free)) comparator.skip_span(operand, usage.axis, span);
  for (const Span span : usage.spans(Use::zero))
    comparator.compare_span(usage.finding, operand, usage.axis, span, zeros);
  const std::vector<Span> kept = usage.spans(Use::kept);
  if (before == nullptr && !kept.empty()) {
    verdict.notes.push_back(fmt::format("{} is unchecked, since the capture has no inputs/{}", usage.rule, spec.name));
    verdict.unchecked.push_back(verdict.notes.back());
  }
  for (const Span span : kept) {
    if (before != nullptr) {
      comparator.compare_span(usage.finding, operand, usage.axis, span, *before);
    } else {
      comparator.skip_span(operand, usage.axis, span);
    }
  }
  const auto rest = call.capture().pool_rests.find(spec.name);
  if (spec.direction == Direction::state && rest != call.capture().pool_rests.end() &&
      rest->second.checksum_before != rest->second.checksum_after) {
    verdict.add({usage.finding, spec.name,
                 "the checksum of the slots that were not captured changed, so one of them was written"});
  }
  if (comparator[operand].covered != output.size()) {
    throw std::logic_error(fmt::format("the reference of {} covers {} of the {} elements of {}", call.op().name,
                                       comparator[operand].covered, output.size(), spec.name));
  }
}

}  // namespace radiance
