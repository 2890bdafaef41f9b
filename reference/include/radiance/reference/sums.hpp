#pragma once

#include "radiance/reference/balls.hpp"

namespace radiance {

// Sums of many terms. Each bound holds for every order and grouping of f32 additions, fused or not, rounded or
// truncated, on vector and matrix units.

/// The relative error of a sum of `terms` products, against the sum of their magnitudes.
double sum_error(Index terms);

/// Row i is the sum of `addend`, which may have no rows, and of window[i + j] * weights[j] over the rows j of
/// `weights`. Each product but the first `unrounded` is first rounded to `products`, if given.
Balls convolve(const Balls& window, const Balls& weights, const Balls& addend, std::optional<Narrow> products,
               Index unrounded = 0);
/// A column.
Balls row_sums_of_squares(const Balls& balls);
/// Prefix sums down each column.
Balls running_sums(const Balls& balls);
/// A column of upper bounds on each row's 2-norm: of its midpoints if `of_mid`, plus that of its radii.
Balls row_norms(const Balls& balls, bool of_mid);

/// Which factor of a matrix product is transposed.
enum class Transpose : std::uint8_t { neither, left, right };

/// A matrix product. `addend`, if given, may be the accumulator's first value.
Balls matrix_product(const Balls& left, const Balls& right, Transpose which, const Balls* addend = nullptr);
/// left * transpose(right), for a caller who keeps only the cells up to the diagonal. The others may be wrong.
Balls lower_products(const Balls& left, const Balls& right);

/// The inverse of I + A, where A is strictly lower triangular, by substitution in either direction.
Balls unit_lower_inverse(const Balls& strictly_lower);

/// How a kernel accumulates a long sum.
struct Accumulation {
  bool exact_on_integers = true;
  std::optional<Format> partials;     ///< Split-K partial sums pass through this format.
  std::optional<Format> accumulator;  ///< The running sum is kept in this format.
};

/// left * transpose(right) over a long inner axis, taken a stretch at a time in natural order. Besides the proven
/// radius, which is many ULPs wide for thousands of terms, it gives a plausible and a typical one.
class LongDot {
 public:
  /// The longest stretch that the plausible radius is derived for.
  static constexpr Index stretch = 256;

  LongDot(Index rows, Index columns, Accumulation accumulation);

  void add(const Balls& left, const Balls& right);
  /// A stretch of `terms` exact terms per cell, summed by the caller. Every term is a multiple of `grain`.
  void add_summed(std::span<const double> sums, std::span<const double> magnitudes, Index terms, double grain);
  /// One more term, such as a bias. It may have one row.
  void add_term(const Balls& term);
  Balls total() const;

 private:
  /// The prefix sums once more, in short steps. Only 16-bit partials need them.
  struct Path {
    Balls sum;
    Balls energy;  ///< The sum of their squares, over all terms.
    Index longest_step = 0;
  };

  void add_stretch(std::span<const double> sums, std::span<const double> magnitudes, Index terms, double grain);
  void follow(std::span<const double> sums, Index terms);
  double running_squares(Index cell, double norm) const;
  double typical_with_partials(Index cell, double norm, double visible_drift) const;

  Accumulation accumulation_;
  Path path_;
  Index terms_ = 0;
  double grain_;
  Balls sum_;
  Balls magnitude_;
  Balls inherited_;
  Balls lowest_;  ///< Of the prefix sums.
  Balls highest_;
  Balls area_;     ///< The sum of the prefix sums' magnitudes, over all terms.
  Balls squares_;  ///< Of the stretches' sums.
};

/// Takes a LongDot's total through further operations, which on their own would keep only the proven radius.
Balls through_each_radius(const Balls& total, const std::function<Balls(const Balls&)>& operations);

/// One row of NVFP4 operands: two codes a byte, and one e4m3 scale per 16 codes.
struct Fp4Row {
  const std::byte* codes;
  Tile scales;  ///< Row by row. There may be more than are needed.
};
/// The dot product of each row with `vector`, as one row.
Balls fp4_dots(std::span<const Fp4Row> rows, const Fp4Row& vector, Index length, Accumulation accumulation);

}  // namespace radiance
