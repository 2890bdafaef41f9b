#pragma once

#include <limits>

#include "radiance/reference/balls.hpp"

namespace radiance {

/// The values of an output format that each of `count` balls allows, as three rows: the lowest, the rounded midpoint,
/// and the highest. `radius` may be null.
Balls accepted_values(const double* mid, const double* radius, Index count, Narrow to);

/// The outputs that their balls do not allow, in order. `radius` may be null.
std::vector<Index> find_outside(const Balls& observed, const double* mid, const double* radius, Narrow to,
                                bool propagates_nan);

/// A bound below this says that an output is zero, but for underflow.
double negligible(Format format);

/// What comparing outputs with their balls found. Counts are doubles so that the loops vectorise.
struct Screen {
  double outside = 0;      ///< Beyond the radius, the plausible one where there is one.
  double misrounded = 0;   ///< Bounded, and not the rounded midpoint.
  double unbounded = 0;    ///< Any value would do.
  double telling = 0;      ///< Zero would have failed. A rough screen may count too few,
  double blind = 0;        ///< and too many of these: zero would have passed, though the bound is not negligible.
  double inexact = 0;      ///< The radius is finite, and not zero.
  double untruncated = 0;  ///< Of a rough screen: certainly not the truncated midpoint.
  double error_squares = 0;
  double reference_squares = 0;
  double blind_squares = 0;  ///< Of the largest values that the blind but bounded outputs could have had, or more.
  double radius_used = 0;    ///< The largest share of its radius that any element needed.
  double ulps = 0;           ///< The largest distance from the rounded midpoint.
  double smallest_misrounded = std::numeric_limits<double>::infinity();  ///< In magnitude.
  double largest_misrounded = 0;

  Screen& operator+=(const Screen& other);
};

/// An infinity of radius zero is a value like any other. Else a non-finite midpoint demands a non-finite output if
/// `propagates_nan`, unless rounding to the format can make it finite.
Screen screen(const Balls& observed, const Balls& expected, Narrow to, bool propagates_nan);

/// A first pass over a LongDot with f32 accumulation, of left * transpose(right) plus `bias`, which may have no rows.
/// It gives a screen only if it proves that every output lies within its typical and its plausible radius, and that
/// these are finite, not zero, and for some output exclude zero. Its figures are from f32 sums and narrower radii.
std::optional<Screen> screen_rough_dots(const Tile& left, const Tile& right, const Balls& bias, const Balls& observed,
                                        Narrow to);

/// scale * (gates * queries * transpose(state) + scores * values), where `gates` is a column and the first product is
/// the second's addend.
struct ReadOut {
  Tile queries;
  Tile state;
  Tile values;
  Balls gates;
  Balls scores;
  Balls scale;
};
/// A first pass, which gives a screen only if it proves that every output lies within its ball, and that the balls are
/// finite. Its figures are from f32 sums and narrower radii.
std::optional<Screen> screen_rough_read_out(const ReadOut& terms, const Tile& observed, Narrow to);

/// How far an output row is from the reference.
struct RowError {
  double error = 0;  ///< Squared, as is the size.
  double size = 0;
  double along = 0;  ///< The error's dot product with the reference.
};
std::vector<RowError> row_errors(const Balls& observed, const Balls& expected);

/// The elements that lie beyond their typical radius.
struct Stragglers {
  double expected = 0;         ///< How many a right kernel has, at most, on average.
  std::vector<double> values;  ///< Their midpoints.
};
Stragglers find_stragglers(const Balls& observed, const Balls& expected, Narrow to);

}  // namespace radiance
