#include "radiance/check/tensor_diff.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "radiance/core/region.hpp"

namespace radiance {
namespace {

constexpr Index block_elements = 1 << 16;
constexpr Index most_shares = 64;
constexpr std::uint64_t no_distance = std::numeric_limits<std::uint64_t>::max();

// A dense tensor's elements by their flat position. The two values of a packed byte count as two elements.
class Elements {
 public:
  explicit Elements(const Tensor& tensor)
      : tensor_(tensor.is_dense() ? tensor : tensor.clone()), width_(tensor.element_bytes()) {}

  const Tensor& tensor() const { return tensor_; }
  Index per_byte() const { return is_packed(tensor_.format) ? 2 : 1; }

  std::uint64_t bits(Index i) const {
    if (is_packed(tensor_.format)) return std::to_integer<unsigned>(tensor_.data[i / 2]) >> (4 * (i % 2)) & 15;
    if (width_ == 2) return word<std::uint16_t>(i);
    return width_ == 4 ? word<std::uint32_t>(i) : load_bits(tensor_.data + i * width_, width_);
  }

  // The two formats of nearly all large tensors need no call.
  double value(std::uint64_t bits) const {
    if (tensor_.format != Format::bf16 && tensor_.format != Format::f32) return decode(tensor_.format, bits);
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits << (32 - 8 * width_)));
  }

 private:
  template <class Word>
  Word word(Index i) const {
    Word result;
    std::memcpy(&result, tensor_.data + i * sizeof result, sizeof result);
    return result;
  }

  Tensor tensor_;
  Index width_;
};

// What one thread found in its share of the elements.
struct Share {
  Difference found;
  std::array<Index, 65> histogram{};
  Index first = -1;
  Index worst = -1;
  std::uint64_t worst_distance = 0;
  Index finite = 0;
  double error_sum = 0;
  double error_squares = 0;
  double right_squares = 0;

  // `later` holds later elements.
  void append(const Share& later) {
    found.differing += later.found.differing;
    found.beyond_limit += later.found.beyond_limit;
    found.nan_mismatches += later.found.nan_mismatches;
    found.ulps = std::max(found.ulps, later.found.ulps);
    found.absolute = std::max(found.absolute, later.found.absolute);
    found.relative = std::max(found.relative, later.found.relative);
    std::vector<double>& cells = found.heat.cells;
    for (std::size_t i = 0; i < cells.size(); ++i) cells[i] = std::max(cells[i], later.found.heat.cells[i]);
    for (std::size_t i = 0; i < found.map.cells.size(); ++i) found.map.cells[i] += later.found.map.cells[i];
    for (std::size_t i = 0; i < histogram.size(); ++i) histogram[i] += later.histogram[i];
    if (first < 0) first = later.first;
    if (later.worst >= 0) consider(later.worst, later.worst_distance);
    finite += later.finite;
    error_sum += later.error_sum;
    error_squares += later.error_squares;
    right_squares += later.right_squares;
  }

  void consider(Index position, std::uint64_t distance) {
    if (worst >= 0 && distance <= worst_distance) return;
    worst = position;
    worst_distance = distance;
  }
};

Format coarser(Format left, Format right) {
  if (!is_float(left)) return left == right ? left : Format::i64;
  return info(left).mantissa_bits <= info(right).mantissa_bits ? left : right;
}

class ElementWalk {
 public:
  ElementWalk(const Tensor& left, const Tensor& right, const CompareOptions& options)
      : left_(left),
        right_(right),
        format_(coarser(left.format, right.format)),
        is_one_format_(left.format == right.format),
        sign_(info(format_).specials == Specials::ieee ? std::uint64_t{1} << (8 * info(format_).bytes - 1) : 0),
        limit_(is_float(format_) ? options.max_ulp : std::nullopt),
        rows_(left.shape.empty() ? 1 : left.shape[0]),
        row_(rows_ == 0 ? 0 : left.size() * left_.per_byte() / rows_),
        detail_(options.detail) {}

  Difference run(const Usage& usage) const {
    const std::vector<Span> blocks = blocks_outside(usage);
    Index compared = 0;
    for (const Span block : blocks) compared += block.count;
    if (std::ranges::all_of(blocks, [&](Span block) { return has_same_bits(block); }))
      return {.format = format_, .compared = compared, .ulp_histogram = {compared}};

    const Index count = std::min(std::ssize(blocks), most_shares);
    std::vector<Share> shares(count, Share{.found = {.format = format_,
                                                     .compared = compared,
                                                     .heat = detail_ ? empty_map() : CellMap(),
                                                     .map = empty_map()}});
#pragma omp parallel for schedule(dynamic) if (count > 1)
    for (Index share = 0; share < count; ++share) {
      for (Index i = std::ssize(blocks) * share / count; i < std::ssize(blocks) * (share + 1) / count; ++i)
        scan(blocks[i], shares[share]);
    }
    for (Index share = 1; share < count; ++share) shares[0].append(shares[share]);
    return conclude(std::move(shares[0]));
  }

 private:
  std::vector<Span> blocks_outside(const Usage& usage) const {
    const Index size = rows_ * row_;
    const Index run = usage.uses.empty() ? size : usage.run * left_.per_byte();
    const auto is_free = [&](Index value) { return usage.of(value / left_.per_byte()) == Use::free; };
    std::vector<Span> blocks;
    for (Index first = 0; first < size;) {
      Index end = first;
      while (end < size && !is_free(end)) end += run;
      for (Index begin = first; begin < end; begin += block_elements)
        blocks.push_back({begin, std::min(block_elements, end - begin)});
      first = end + run;
    }
    return blocks;
  }

  bool has_same_bits(Span block) const {
    const auto bytes = [&](Index elements) { return elements * info(format_).bytes / left_.per_byte(); };
    return is_one_format_ && std::memcmp(left_.tensor().data + bytes(block.begin),
                                         right_.tensor().data + bytes(block.begin), bytes(block.count)) == 0;
  }

  CellMap empty_map() const {
    CellMap map{"first axis",
                "other axes",
                rows_,
                row_,
                std::min(rows_, CellMap::largest_side),
                std::min(row_, CellMap::largest_side)};
    map.cells.resize(map.rows * map.columns);
    return map;
  }

  // Neither value is NaN.
  std::uint64_t distance(std::uint64_t left_bits, std::uint64_t right_bits, double left, double right) const {
    if (!is_one_format_) {
      return ulp_distance(format_, encode(format_, left), encode(format_, right)).value_or(no_distance - 1);
    }
    if (sign_ == 0) return *ulp_distance(format_, left_bits, right_bits);
    const std::uint64_t first = left_bits & ~sign_;
    const std::uint64_t second = right_bits & ~sign_;
    return ((left_bits ^ right_bits) & sign_) != 0 ? first + second : std::max(first, second) - std::min(first, second);
  }

  void scan(Span block, Share& share) const {
    Difference& found = share.found;
    for (Index i = block.begin; i < block.end(); ++i) {
      const std::uint64_t left_bits = left_.bits(i);
      const std::uint64_t right_bits = right_.bits(i);
      const double left = left_.value(left_bits);
      const double right = right_.value(right_bits);
      const double error = left - right;
      if (std::isfinite(error)) {
        ++share.finite;
        share.error_sum += error;
        share.error_squares += error * error;
        share.right_squares += right * right;
      }
      const bool are_nan = std::isnan(left) && std::isnan(right);
      if (is_one_format_ ? left_bits == right_bits : left == right || are_nan) continue;

      ++found.differing;
      std::uint64_t ulps = 0;
      if (std::isnan(left) != std::isnan(right)) {
        ulps = no_distance;
        ++found.nan_mismatches;
      } else if (!are_nan) {
        ulps = distance(left_bits, right_bits, left, right);
        ++share.histogram[std::bit_width(ulps)];
        found.ulps = std::max(found.ulps, ulps);
        found.absolute = std::max(found.absolute, std::abs(error));
        if (right != 0 && std::abs(error) > found.relative * std::abs(right)) found.relative = std::abs(error / right);
      }
      share.consider(i, ulps);
      if (detail_) warm(found.heat, i, ulps);
      // Infinity is one step from the largest number, but it is no near miss.
      if (limit_ && ulps <= static_cast<std::uint64_t>(*limit_) && std::isinf(left) == std::isinf(right)) continue;
      if (found.beyond_limit++ == 0) share.first = i;
      ++cell_of(found.map, i);
    }
  }

  double& cell_of(CellMap& map, Index i) const {
    return map.cells[i / row_ * map.rows / rows_ * map.columns + i % row_ * map.columns / row_];
  }

  void warm(CellMap& heat, Index i, std::uint64_t ulps) const {
    double& cell = cell_of(heat, i);
    cell = std::max(cell, ulps == no_distance ? HUGE_VAL : static_cast<double>(ulps));
  }

  std::optional<ElementPair> pair_at(Index position) const {
    if (position < 0) return std::nullopt;
    const Shape& shape = left_.tensor().shape;
    Shape index = dense_strides(shape);
    for (std::size_t axis = 0; axis < index.size(); ++axis)
      index[axis] = position / left_.per_byte() / index[axis] % shape[axis];
    return ElementPair{index, to_string(index), left_.value(left_.bits(position)), right_.value(right_.bits(position))};
  }

  Difference conclude(Share share) const {
    Difference found = std::move(share.found);
    found.relative_l2 = share.error_squares == 0 ? 0 : std::sqrt(share.error_squares / share.right_squares);
    found.bias = share.finite == 0 ? 0 : share.error_sum / static_cast<double>(share.finite);
    found.first = pair_at(share.first);
    found.worst = pair_at(share.worst);
    found.ulp_histogram.assign(share.histogram.begin(), share.histogram.begin() + std::bit_width(found.ulps) + 1);
    found.ulp_histogram[0] = found.compared - found.nan_mismatches;
    for (std::size_t i = 1; i < found.ulp_histogram.size(); ++i) found.ulp_histogram[0] -= found.ulp_histogram[i];
    return found;
  }

  Elements left_;
  Elements right_;
  Format format_;
  bool is_one_format_;
  std::uint64_t sign_;  // Of an IEEE format, whose codes are in order of magnitude. Otherwise 0.
  std::optional<Index> limit_;
  Index rows_;
  Index row_;  // Elements per position of the first axis.
  bool detail_;
};

}  // namespace

Difference compare_tensors(const Tensor& left, const Tensor& right, const CompareOptions& options, const Usage& usage) {
  if (left.shape != right.shape)
    return {.mismatch =
                fmt::format("the shapes differ: A is {}, B is {}", to_string(left.shape), to_string(right.shape))};
  const bool has_nibbles = is_packed(left.format) || is_packed(right.format);
  if (left.format != right.format && (has_nibbles || is_float(left.format) != is_float(right.format)))
    return {.mismatch = fmt::format("the dtypes differ: A is {}, B is {}", name(left.format), name(right.format))};
  return ElementWalk(left, right, options).run(usage);
}

}  // namespace radiance
