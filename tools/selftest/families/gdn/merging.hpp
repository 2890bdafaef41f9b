// Solvers that merge the inverses of diagonal blocks on matrix units, whose factors are narrow.
#pragma once

#include <bit>

#include "../../subjects/table.hpp"

namespace radiance::selftest {

/// By halves, or a row of blocks at a time with the products taken in the other order. f32 stands for TF32.
template <Format Narrow, bool ByRows>
Matrix by_merging(const Matrix& mixing) {
  if (mixing.rows <= 16) return by_substitution(mixing);
  const auto narrow = [](float value) {
    return Narrow == Format::f32 ? std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & ~0x1FFFU)
                                 : narrowed(value, Narrow);
  };
  const auto multiply = [&](const Matrix& a, const Matrix& b) { return times(mapped(a, narrow), mapped(b, narrow)); };
  const Span upper{
      0, ByRows ? (mixing.rows - 1) / 16 * 16 : static_cast<Index>(std::bit_floor<std::uint64_t>(mixing.rows - 1))};
  const Span lower{upper.count};
  const Matrix first = by_merging<Narrow, ByRows>(mixing.block(upper, upper));
  const Matrix second = by_merging<Narrow, ByRows>(mixing.block(lower, lower));
  const Matrix between = mixing.block(lower, upper);
  const Matrix corner =
      ByRows ? multiply(multiply(second, between), first) : multiply(second, multiply(between, first));
  Matrix inverse = first.block({0, mixing.rows}, {0, mixing.rows});
  inverse.paste(corner.scaled(-1), lower.begin, 0);
  inverse.paste(second, lower.begin, lower.begin);
  return inverse;
}

/// For Design::dispatch.
template <bool ByRows = false>
void merge_in_dtype(Design& design, const Task& task) {
  design.solver = task.dtype == Format::f16 ? by_merging<Format::f16, ByRows> : by_merging<Format::bf16, ByRows>;
}

}  // namespace radiance::selftest
