#include "loose_tensors.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <cstring>

namespace radiance {
namespace {

// With two axes at least, so that a vector is one line of a map.
Tensor without_leading_ones(Tensor tensor) {
  while (tensor.rank() > 2 && tensor.shape[0] == 1) tensor = tensor.select(0, 0);
  tensor.strides.insert(tensor.strides.begin(), std::max<Index>(2 - tensor.rank(), 0), tensor.size());
  tensor.shape.insert(tensor.shape.begin(), std::max<Index>(2 - tensor.rank(), 0), 1);
  return tensor;
}

// Counts, masks and round numbers are all bf16 too, but were never rounded to it. So some values must be fractions
// that need bf16's last bit.
std::optional<Tensor> narrowed(const Tensor& tensor) {
  constexpr Index least_witnesses = 4;
  if (tensor.format != Format::f32) return std::nullopt;
  const Tensor wide = tensor.is_dense() ? tensor : tensor.clone();
  const Tensor narrow = Tensor::allocate(Format::bf16, wide.shape);
  Index witnesses = 0;
  for (Index i = 0, count = wide.size(); i < count; ++i) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, wide.data + 4 * i, 4);
    if ((bits & 0xFFFF) != 0) return std::nullopt;
    const auto half = static_cast<std::uint16_t>(bits >> 16);
    std::memcpy(narrow.data + 2 * i, &half, 2);
    witnesses += half % 2 == 1 && std::abs(std::bit_cast<float>(bits)) < 64 ? 1 : 0;
  }
  return witnesses >= least_witnesses ? std::optional(narrow) : std::nullopt;
}

}  // namespace

Difference compare_loose_tensors(const Tensor& left, const Tensor& right, const CompareOptions& options,
                                 std::string& note) {
  const Tensor first = without_leading_ones(left);
  const Tensor second = without_leading_ones(right);
  if (first.shape != second.shape) return compare_tensors(left, right, options);
  Difference found = compare_tensors(first, second, options);
  if (found.differing > 0 && found.format == Format::f32) {
    const std::optional<Tensor> narrow_first = narrowed(first);
    const std::optional<Tensor> narrow_second = narrowed(second);
    if (narrow_first && narrow_second) {
      found = compare_tensors(*narrow_first, *narrow_second, options);
      note = "both are bf16 that was widened to f32, so ULPs are those of bf16";
    } else if (narrow_first || narrow_second) {
      note = fmt::format("{} is f32, but its every value is a bf16. If it was widened, give it the dtype bf16",
                         narrow_first ? "A" : "B");
    }
  }
  for (std::optional<ElementPair>* pair : {&found.first, &found.worst}) {
    if (!*pair) continue;
    Shape& index = (*pair)->index;
    index.insert(index.begin(), left.rank(), 0);
    index.erase(index.begin(), index.end() - left.rank());
    (*pair)->place = to_string(index);
  }
  if (left.rank() == first.rank()) return found;
  for (CellMap* map : {&found.map, &found.heat}) {
    map->row_label = left.rank() > 2 ? fmt::format("axis {}", left.rank() - first.rank()) : "row";
    map->column_label = left.rank() > 2 ? "later axes" : "element";
  }
  return found;
}

}  // namespace radiance
