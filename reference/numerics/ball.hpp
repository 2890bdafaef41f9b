// Arithmetic on one ball, inlined into the vector loops. docs/numerics.md explains the model.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "lanes.hpp"
#include "radiance/reference/balls.hpp"

namespace radiance::numerics {

inline constexpr double infinity = std::numeric_limits<double>::infinity();

/// The unit roundoff of f32. The extra 2^-20 covers the reference's own fp64 errors, which are 2^-29 of it.
inline constexpr double u = 0x1p-24 * (1 + 0x1p-20);
/// A result below the smallest normal f32 may be flushed to zero.
inline constexpr double flushed = 0x1p-126;
inline constexpr double f32_max = std::numeric_limits<float>::max();

// Unlike std::max and std::min these compile to one instruction. A NaN in `left` gives `right`.
inline double larger(double left, double right) { return left > right ? left : right; }
inline double smaller(double left, double right) { return left < right ? left : right; }
inline Lanes<double> larger(Lanes<double> left, Lanes<double> right) { return left > right ? left : right; }
inline Lanes<double> smaller(Lanes<double> left, Lanes<double> right) { return left < right ? left : right; }
/// The largest lane. None may be NaN.
inline double highest(Lanes<double> values) {
  for (Index left = width<double>; left > 1; left /= 2)
    values = larger(alternate<0>(values, values), alternate<1>(values, values));
  return values[0];
}

/// No order of additions rounds if all terms are multiples of `grain` and every partial sum fits in 24 bits.
inline bool sums_exactly(double magnitude, double grain) { return (magnitude < 0x1p24 * grain) & (grain >= flushed); }

struct Ball {
  double mid;
  double radius;

  double bound() const { return std::abs(mid) + radius; }
};

/// Where f32 may overflow, nothing is known.
inline double unless_overflow(double radius, double magnitude) { return magnitude <= f32_max ? radius : infinity; }

/// Rounding to f32, in any direction, costs at most one ULP, which is 2 u. An exact result that f32 holds costs
/// nothing.
inline Ball rounded_to_f32(Ball exact) {
  const double magnitude = exact.bound();
  const double head = std::bit_cast<double>(std::bit_cast<std::uint64_t>(exact.mid) & ~std::uint64_t{0x1FFFFFFF});
  const bool is_held = (exact.radius == 0) & (head == exact.mid) & ((magnitude >= flushed) | (magnitude == 0));
  return {exact.mid, unless_overflow(is_held ? 0 : exact.radius + 2 * u * magnitude + flushed, magnitude)};
}

inline Ball exact_product(Ball left, Ball right) {
  return {left.mid * right.mid, left.radius * right.bound() + std::abs(left.mid) * right.radius};
}

/// Rounds doubles to a narrower format without leaving the vector registers.
class Rounder {
 public:
  Rounder(int mantissa_bits, double lowest_binade, double largest, Rounding rounding)
      : precision_(std::ldexp(1.0, -mantissa_bits)),
        unused_bits_(52 - mantissa_bits),
        lowest_binade_(lowest_binade),
        largest_(largest),
        overflow_(rounding == Rounding::toward_zero ? largest : infinity),
        // One fp64 ULP outward breaks a tie and changes nothing else.
        nudge_(rounding == Rounding::ties_away ? 1 + 0x1p-52 : 1),
        step_back_(rounding == Rounding::toward_zero ? 1 : 0) {}
  explicit Rounder(Narrow to)
      : Rounder(info(to.format).mantissa_bits, smallest_normal(to.format), largest_finite(to.format), to.rounding) {}

  Rounder saturating() const {
    Rounder copy = *this;
    copy.overflow_ = largest_;
    return copy;
  }

  template <class Value>
  Value ulp(Value value) const {
    return binade_within(value, lowest_binade_, 0x1p200) * precision_;
  }
  double smallest() const { return lowest_binade_ * precision_; }
  double largest() const { return largest_; }
  /// How far from an output, in ULPs, the value that was rounded to it can lie.
  double reach() const { return 0.5 + 0.5 * step_back_; }

  /// Of a double, or a vector of them.
  template <class Value>
  Value operator()(Value value) const {
    // Adding 1.5 * 2^52 ULPs pushes the unwanted bits out of the double.
    const Value step = ulp(value);
    const Value shift = step * 0x1.8p52;
    const Value nudged = value * nudge_;
    const Value nearest = magnitude((nudged + shift) - shift);
    const Value size = nearest > magnitude(value) ? nearest - step_back_ * step : nearest;
    return with_sign(size > largest_ ? Value{} + overflow_ : size, value);
  }

  /// Rounding is monotonic, so the rounded ends enclose every rounded value. Most balls become one point.
  Ball operator()(Ball ball) const {
    const double low = (*this)(ball.mid - ball.radius);
    const double high = (*this)(ball.mid + ball.radius);
    const double radius = (high - low) / 2;
    if (low == high) return {low, 0};
    return {radius < infinity ? low + radius : ball.mid, radius < infinity ? radius : infinity};
  }

  /// The count of codes between two finite values of the format.
  Lanes<double> distance(Lanes<double> left, Lanes<double> right) const {
    // The sum below has the same digits as a subnormal value, and twice a normal one has, so its bits count the codes.
    using Bits = BitsOf<Lanes<double>>;
    const Lanes<double> lowest = Lanes<double>{} + lowest_binade_;
    const auto ordinal = [&](Lanes<double> value) {
      const Lanes<double> size = magnitude(value);
      const Bits codes = std::bit_cast<Bits>(size + (size > lowest ? size : lowest)) - std::bit_cast<Bits>(lowest);
      return value < 0 ? -codes : codes;
    };
    // Added to the bits of 1.5 * 2^52, a small integer becomes that much more than it.
    const Bits difference = (ordinal(left) - ordinal(right)) >> unused_bits_;
    return magnitude(std::bit_cast<Lanes<double>>(difference + std::bit_cast<std::int64_t>(0x1.8p52)) - 0x1.8p52);
  }

 private:
  double precision_;
  int unused_bits_;
  double lowest_binade_;
  double largest_;
  double overflow_;
  double nudge_;
  double step_back_;
};

}  // namespace radiance::numerics
