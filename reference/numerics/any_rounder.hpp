// Rounding to the formats that Rounder does not serve.
#pragma once

#include "ball.hpp"

namespace radiance::numerics {

/// Whether Rounder serves: a float that is narrower than a double, and overflows to an infinity.
inline bool overflows_to_infinity(Narrow to) {
  return info(to.format).specials == Specials::ieee && to.format != Format::f64 && !to.saturates;
}

/// Rounds to any format. What lies past its range becomes an infinity if there is one and it does not saturate, and
/// else the nearest end of the range.
class AnyRounder {
 public:
  explicit AnyRounder(Narrow to) : to_(to), is_integer_(!is_float(to.format)) {
    const FormatInfo& format = info(to.format);
    if (!is_integer_ && to.format != Format::f64) floats_.emplace(to);
    if (format.specials == Specials::ieee && !to.saturates) return;
    highest_ = largest_finite(to.format);
    lowest_ = is_integer_ ? (format.is_signed ? -highest_ - 1 : 0)
                          : (format.is_signed ? -highest_ : smallest_normal(to.format));
    overflows_to_nan_ = !is_integer_ && !to.saturates && format.specials != Specials::none;
  }

  double operator()(double value) const { return std::clamp(unclamped(value), lowest_, highest_); }
  /// In a float format with no infinity, torch's cast makes NaN of an overflow, and the hardware's the largest value.
  bool may_give_nan(Ball ball) const { return overflows_to_nan_ && std::isinf(unclamped(ball.bound())); }

  Ball operator()(Ball ball) const {
    const double low = (*this)(ball.mid - ball.radius);
    const double high = (*this)(ball.mid + ball.radius);
    if (!(ball.radius < infinity) || may_give_nan(ball)) return {ball.mid, infinity};
    if (low == high) return {low, 0};
    return high - low < infinity ? Ball{low + (high - low) / 2, (high - low) / 2} : Ball{ball.mid, infinity};
  }

 private:
  double unclamped(double value) const {
    if (floats_) return (*floats_)(value);
    if (!is_integer_) return value;
    if (to_.rounding == Rounding::nearest_even) return std::nearbyint(value);
    return to_.rounding == Rounding::ties_away ? std::round(value) : std::trunc(value);
  }

  Narrow to_;
  bool is_integer_;
  std::optional<Rounder> floats_;
  double lowest_ = -infinity;
  double highest_ = infinity;
  bool overflows_to_nan_ = false;
};

}  // namespace radiance::numerics
