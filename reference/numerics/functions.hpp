// One device function on one ball. The budgets cover the fast intrinsics as the CUDA C++ Programming
// Guide tabulates them, and AMD's 1-ULP v_exp_f32, v_log_f32, v_rcp_f32 and v_rsq_f32. One ULP is at most 2 u.
#pragma once

#include "ball.hpp"

namespace radiance::numerics {

// e^-104 is below half the smallest f32 subnormal.
inline constexpr double underflows = 104;

// __expf(x) errs by 2 + 1.173 |x| ULPs. That is the same as moving x by (4 + 2.35 |x|) u. Kernels that work in base 2
// multiply by log2(e) themselves, which is the same term; a further 2 u covers a final scaling.
template <class T>
T exponent_error(T magnitude) {
  return (6 + 2.5 * magnitude) * u;
}

// Fast division errs by 2 ULPs on NVIDIA and 2.5 on AMD.
inline constexpr double division_error = 5 * u;

// Kept clear of fp64's own subnormals, which are slow.
inline double exponent(double value) { return smaller(200, larger(-200, value)); }

// A shift t <= 1 of the argument changes the result by a factor within e^t - 1 <= t + t^2 of one.
inline Ball exp_of(Ball x, double value) {
  const double shift = x.radius + exponent_error(x.bound());
  const double radius = shift <= 1 ? value * shift * (1 + shift) + flushed : infinity;
  const bool vanishes = x.mid + shift < -underflows;
  return {vanishes ? 0 : value, vanishes ? flushed : unless_overflow(radius, value + radius)};
}

// ln(sigmoid) has slope 1 - sigmoid, which changes by at most e^t over a shift t. For t <= 1/4 the relative change is
// therefore below (1 - s) t (1 + 3 t). The addition and the division follow. A denominator past 2^126 may give zero.
inline Ball sigmoid_of(Ball x, double exp_minus_x) {
  const double value = 1 / (1 + exp_minus_x);
  const double shift = x.radius + exponent_error(x.bound());
  const bool saturated = std::abs(x.mid) - shift > underflows;
  const double moved = saturated ? 0 : shift <= 0.25 ? value * (1 - value) * shift * (1 + 3 * shift) : 1;
  return {value, moved + (value + moved) * (3 * u + division_error) + flushed};
}

// Kernels compute ln(1 + e^x), or max(x, 0) + ln(1 + e^-|x|), and return x itself past 20, where that is off by less
// than u. The slope is sigmoid(x) <= min(1, e^x). Rounding 1 + e^x moves the logarithm by 2 u, and __logf errs by
// 2^-21.41 (6.1 u) near one and by 3 ULPs elsewhere, so the error has an absolute part of 9 u however small the result.
inline Ball softplus_of(Ball x, double logarithm) {
  const double value = x.mid > 100 ? x.mid : logarithm;
  const double shift = x.radius + exponent_error(smaller(x.bound(), underflows));
  // sigmoid(x) <= softplus(x), and e^shift <= 1 + 2 shift.
  const double slope = shift <= 1 ? smaller(1, value * (1 + 2 * shift)) : 1;
  return Ball{value, slope * shift + 9 * u + 8 * u * (value + shift)};
}

// Covers rsqrt, and an approximate square root (2 ULPs) followed by a fast division. The function is convex, so the
// low end moves it most.
inline Ball rsqrt_of(Ball x) {
  const double value = 1 / std::sqrt(x.mid);
  const double highest = 1 / std::sqrt(x.mid - x.radius);
  const double radius = highest - value + highest * (4 * u + division_error);
  return Ball{value, x.mid - x.radius >= flushed ? radius : infinity};
}

}  // namespace radiance::numerics
