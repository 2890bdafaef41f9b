#pragma once

#include "radiance/core/op.hpp"

namespace radiance::fills {

/// The kinds of values that every op is tried on, from the setting `values`.
enum class Regime : std::uint8_t {
  ordinary,  ///< As a model gives them. Also values=large, which only scales activations up.
  exact,     ///< Small integers times powers of two, so that no sum rounds.
  hostile,   ///< Outliers, cancellation, one sign, zeros, and the ends of the format's range.
};
Regime regime(const Draw& draw);

/// As `scale * random.normal()` for each value in turn, on the vector units.
void draw_normals(Random& random, double scale, std::span<double> row);
/// As `encode_all`, likewise. `destination` is aligned.
void store_row(Format format, std::span<const double> row, std::byte* destination);

/// Values of about the size `scale`. Hostile ones stay small enough that a product of two does not overflow f32.
Fill activation(double scale = 1);
/// The other factor of a product with an activation. Hostile values pair with the activation's to cancel.
Fill weight(double scale = 1);
/// As `activation`, but hostile values stay within 2^6 of `scale`, for operands that feed a recurrence.
Fill moderate(double scale = 1);
/// As `moderate`, for a state that kernels keep in f32. With values=large, what is read from it passes 65504.
Fill wide_state(double scale = 1);
/// For an operand that may have a format of one byte: there the values of `fill` become codes, and saturate.
Fill coded(Fill fill);
/// Between two numbers, both included, and whole if the format is an integer one. Hostile values favour the ends.
Fill within(double low, double high);
/// `reals` for the float formats, rounded to codes in those of one byte. An integer of one byte takes any value.
Fill any_format(Fill reals);

}  // namespace radiance::fills
