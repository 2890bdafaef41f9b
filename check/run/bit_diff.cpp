#include "bit_diff.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "radiance/check/judge.hpp"
#include "radiance/core/usage.hpp"

namespace radiance {
namespace {

Tensor dense(const Tensor& tensor) { return tensor.is_dense() ? tensor : tensor.clone(); }

std::uint64_t bits_at(const Tensor& tensor, Index position) {
  return load_bits(tensor.data + position * tensor.element_bytes(), tensor.element_bytes());
}

Shape index_of(const Shape& shape, Index position) {
  Shape index(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) index[axis] = position % shape[axis];
  return index;
}

}  // namespace

double value_at(const Tensor& dense, Index position) { return decode(dense.format, bits_at(dense, position)); }

void for_each_difference(const Call& left, const Call& right, Operand operand,
                         const std::function<void(Index)>& visit) {
  if (same_bits(*left.output(operand), *right.output(operand))) return;
  const Tensor first = dense(*left.output(operand));
  const Tensor second = dense(*right.output(operand));
  const Tensor first_before = dense(*left.input(operand));
  const Tensor second_before = dense(*right.input(operand));
  const Usage usage = writes_of(left, operand);
  const Index size = first.size();
  for (Index i = 0; i < size; ++i) {
    if (bits_at(first, i) == bits_at(second, i) || usage.of(i) == Use::free) continue;
    if (bits_at(first, i) == bits_at(first_before, i) && bits_at(second, i) == bits_at(second_before, i)) continue;
    if (!std::isnan(value_at(first, i)) || !std::isnan(value_at(second, i))) visit(i);
  }
}

std::vector<Finding> differing_outputs(const Call& left, const Call& right, const std::string& kind,
                                       std::string_view sides) {
  std::vector<Finding> findings;
  for (int id = 0; id < std::ssize(left.op().operands); ++id) {
    if (left.output({id}) == nullptr) continue;
    const Tensor first = dense(*left.output({id}));
    const Tensor second = dense(*right.output({id}));
    Index count = 0;
    Index worst = 0;
    std::uint64_t furthest = 0;
    constexpr std::uint64_t incomparable = std::numeric_limits<std::uint64_t>::max();
    for_each_difference(left, right, {id}, [&](Index i) {
      const std::uint64_t ulps =
          ulp_distance(first.format, bits_at(first, i), bits_at(second, i)).value_or(incomparable);
      if (count++ > 0 && ulps <= furthest) return;
      worst = i;
      furthest = ulps;
    });
    if (count == 0) continue;
    const std::string distance =
        furthest == incomparable ? "" : fmt::format(", {} ULP{} apart", furthest, furthest == 1 ? "" : "s");
    findings.push_back({kind, left.op().operands[id].name,
                        fmt::format("{} of {} elements differ between {}\nworst: {}: {:.9g} against {:.9g}{}", count,
                                    first.size(), sides, describe_place(left, {id}, index_of(first.shape, worst)),
                                    value_at(first, worst), value_at(second, worst), distance),
                        Basis::exact, count});
  }
  return findings;
}

}  // namespace radiance
