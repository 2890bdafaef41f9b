#pragma once

#include <array>
#include <utility>

#include "radiance/core/tensor.hpp"

namespace radiance {

inline constexpr int max_rank = 5;
using Position = std::array<Index, max_rank>;

/// A range along one axis. A negative count means "to the end".
struct Span {
  Index begin = 0;
  Index count = -1;

  constexpr Index end() const { return begin + count; }
  bool operator==(const Span&) const = default;
};
inline constexpr Span all;

/// A matrix cut from an operand: at most two axes range, and the others are fixed.
struct Region {
  int operand = -1;
  Position origin{};
  int row_axis = -1;  ///< -1: no axis ranges this way.
  int column_axis = -1;
  Index rows = 1;
  Index columns = 1;

  Region transposed() const { return {operand, origin, column_axis, row_axis, columns, rows}; }
  Position position(Index row, Index column) const {
    Position result = origin;
    if (row_axis >= 0) result[row_axis] += row;
    if (column_axis >= 0) result[column_axis] += column;
    return result;
  }
};

/// A handle to an operand of an op. `x(tokens, head, all)` cuts a region; a single range gives one row.
struct Operand {
  int id = -1;

  template <class... Cuts>
  Region operator()(Cuts... cuts) const {
    Region region{.operand = id};
    int axis = 0;
    (cut(region, axis++, cuts), ...);
    return region;
  }

 private:
  static void cut(Region& region, int axis, Index position) { region.origin[axis] = position; }
  static void cut(Region& region, int axis, Span span) {
    region.origin[axis] = span.begin;
    region.row_axis = std::exchange(region.column_axis, axis);
    region.rows = std::exchange(region.columns, span.count);
  }
};

/// The memory of a region.
struct Tile {
  Format format;
  const std::byte* data;
  Index rows;
  Index columns;
  Index row_stride;  ///< In bytes.
  Index column_stride;

  const std::byte* address(Index row, Index column) const { return data + row * row_stride + column * column_stride; }
};

/// Throws std::out_of_range if the region leaves the tensor.
Tile cut(const Tensor& tensor, const Region& region);

}  // namespace radiance
