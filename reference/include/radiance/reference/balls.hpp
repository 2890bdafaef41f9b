#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "radiance/core/region.hpp"

namespace radiance {

/// A matrix of midpoints with radii. Each ball holds every value that a right f32 kernel can have at that point of the
/// computation. An infinite radius means that nothing is known. Copies share their storage.
struct Balls {
  Index rows = 0;
  Index columns = 0;
  double* mid = nullptr;        ///< Row-major and dense.
  double* radius = nullptr;     ///< Null if all are zero.
  double* plausible = nullptr;  ///< A smaller, statistical radius, where there is one.
  double* typical = nullptr;    ///< With `plausible`: a radius that a right kernel leaves in one element of 20 at most.
  double grain = 0;             ///< If not zero, every value is exact and a multiple of this power of two.
  double subnormal_floor = 0;   ///< If some values are subnormal in their format: its smallest normal value.
  std::shared_ptr<double> storage;

  /// Uninitialised, with room for 1 (midpoints), 2 (radii) or 4 (statistical radii) arrays.
  static Balls allocate(Index rows, Index columns, int arrays = 2);
  static Balls filled(Index rows, Index columns, double value);
  /// A scalar that reaches the kernel rounded to f32.
  static Balls scalar(double value);

  Index size() const { return rows * columns; }
  Balls slice(Span span) const;
  Balls reshaped(Index new_rows, Index new_columns) const;
  Balls midpoints() const;
};

/// A format to round to, and how.
struct Narrow {
  Format format;
  Rounding rounding = Rounding::nearest_even;
  bool saturates = false;  ///< Whether an overflow gives the largest value. In an integer format it always does.
};

inline Tile part(const Tile& tile, Span rows, Span columns) {
  return {tile.format,       tile.address(rows.begin, columns.begin), rows.count, columns.count, tile.row_stride,
          tile.column_stride};
}

/// Subnormal bf16 and f32 values may be read as zero, and subnormal f16 values if `flush_f16`. Integers are exact up to
/// 2^53. A packed format gives its low nibbles.
Balls load(const Tile& tile, bool flush_f16 = false);
/// The largest power of two that divides every midpoint, or zero if they span more than 14 bits.
double common_grain(const Balls& balls);
/// A hint that this thread will load the tile after its next few matrix products.
void load_soon(const Tile& tile);

Balls stack(const Balls& top, const Balls& bottom);
Balls block(const Balls& balls, Span rows, Span columns);
/// Overwrites part of `destination`, which must have radii.
void paste(const Balls& source, const Balls& destination, Index row, Index column);
Balls transpose(const Balls& balls);
/// The midpoints, with `value` throughout some columns.
Balls with_columns(const Balls& balls, std::span<const Index> columns, double value);
/// Zeroes the cells with column > row + diagonal, by selection, so that whatever they held is gone.
Balls lower_triangle(const Balls& balls, Index diagonal);

// One f32 operation per element. An operand with one row or one column is broadcast.
Balls operator+(const Balls& left, const Balls& right);
Balls operator-(const Balls& left, const Balls& right);
Balls operator*(const Balls& left, const Balls& right);
Balls operator-(const Balls& balls);
Balls exp(const Balls& balls);
/// square[i, j] * exp(sums[i] - sums[j]), narrowed if asked, for j <= i + diagonal and else zero. `diagonal` is 0 or
/// -1.
Balls decayed_triangle(const Balls& square, const Balls& sums, Index diagonal, std::optional<Narrow> to = {});
Balls sigmoid(const Balls& balls);
Balls silu(const Balls& balls);
Balls softplus(const Balls& balls);
Balls rsqrt(const Balls& balls);
Balls narrow(const Balls& balls, Narrow to);
Balls truncate_to_tf32(const Balls& balls);
/// What is left of each ball, given that its value was rounded to `observed`.
Balls given_rounding(const Balls& balls, const Balls& observed, Narrow to);
/// Adds the magnitudes of `extra` to the radii.
Balls widened(const Balls& balls, const Balls& extra);

}  // namespace radiance
