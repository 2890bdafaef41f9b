// What each elementwise node does to one value. A radius is proven. A variance is carried to first order as if errors
// were independent, and an f32 operation adds the square of its whole budget, so that only 16-bit roundings and long
// sums make the plausible radius the smaller one.
#pragma once

#include "../functions.hpp"
#include "runs.hpp"

namespace radiance::numerics {

/// Nearer to its format's largest value than this share, a value may overflow.
inline constexpr double safe_share = 1 - 0x1p-7;

/// A result that its arguments' errors move by `moved` at most and by `variance` in the mean square, and that adds an
/// error of its own.
template <class T>
ValueOf<T> with_error(T mid, T moved, T variance, double relative, double absolute = flushed) {
  const T largest = magnitude(mid) + moved;
  const T own = relative * magnitude(mid) + absolute;
  return {mid, largest <= f32_max ? moved + relative * largest + absolute : T{} + infinity,
          magnitude(mid) < safe_share * f32_max ? variance + own * own : T{} + infinity};
}

template <class T>
auto is_exactly_infinite(ValueOf<T> x) {
  return (magnitude(x.mid) == infinity) & (x.radius == 0);
}

// The commonest operations are written on vectors, since their many choices are past what compilers vectorise.

/// Whether it is zero, or a normal number whose mantissa ends in so many zero bits.
inline auto has_bits(Doubles values, int unused) {
  const Doubles size = magnitude(values);
  return (std::bit_cast<Lanes<std::uint64_t>>(values) << (64 - unused) == 0) & (size <= f32_max) &
         ((size >= flushed) | (size == 0));
}

/// As `rounded_to_f32`. An infinity that was given, such as a mask, stays exact.
inline Values operation(Doubles mid, Doubles moved, Doubles variance, Values left, Values right) {
  const auto is_held = (moved == 0) & has_bits(mid, 29);
  const auto is_mask = (magnitude(mid) == infinity) & (is_exactly_infinite(left) | is_exactly_infinite(right));
  return either(is_held | is_mask, Values{mid}, with_error(mid, moved, variance, 2 * u));
}

/// A mask of a format's lowest value may or may not overflow. It is kept as -inf with no bound, whose exp is still 0.
inline Values or_very_low(Values x, double largest) {
  const Doubles endless = Doubles{} + infinity;
  return either((x.mid < -safe_share * largest) & (x.radius != 0), Values{-endless, endless, endless}, x);
}

inline Values added(Values a, Values b) {
  return or_very_low(operation(a.mid + b.mid, a.radius + b.radius, a.variance + b.variance, a, b), f32_max);
}

template <class T>
ValueOf<T> negated(ValueOf<T> x) {
  return {-x.mid, x.radius, x.variance};
}

inline Values multiplied(Values a, Values b) {
  return operation(a.mid * b.mid, a.radius * b.bound() + magnitude(a.mid) * b.radius,
                   a.variance * (square(b.mid) + b.variance) + square(a.mid) * b.variance, a, b);
}

/// A fast reciprocal and a product cover a fast division. It gives zero for a denominator past 2^126, and is exact for
/// a power of two. Exact arguments have errors of zero, which need no dividing.
template <bool AreExact = false>
inline Values divided(Values a, Values b) {
  const auto over = [](Doubles error, Doubles by) { return AreExact ? error : error / by; };
  const Doubles endless = Doubles{} + infinity;
  const Doubles size = magnitude(b.mid);
  const Doubles mid = a.mid / b.mid;
  const auto is_known = (size < 0x1p126) & (size >= flushed) & (square(size) > 49 * b.variance);
  const Doubles moved =
      is_known & (size > b.radius) ? over(a.radius + magnitude(mid) * b.radius, size - b.radius) : endless;
  const Doubles variance = is_known ? over(a.variance + square(mid) * b.variance, square(size)) : endless;
  const auto is_shift = (a.radius + b.radius == 0) & has_bits(b.mid, 52) & has_bits(mid, 29);
  return either(is_known & (is_shift | is_exactly_infinite(a)), Values{mid},
                with_error(mid, moved, variance, division_error + 2 * u));
}

/// The larger's own ball reaches lowest. The other's variance counts where it may plausibly be the larger.
inline Value larger_of(Value a, Value b, double deviations) {
  const bool is_first = (a.mid >= b.mid) | (a.mid != a.mid);
  const Value top = either(is_first, a, b);
  const Value other = either(is_first, b, a);
  const double gap = top.mid - other.mid;
  const bool competes = !(square(gap) > square(deviations) * other.variance) & (other.mid > -infinity);
  return {top.mid, larger(other.radius - gap, top.radius),
          competes ? larger(other.variance, top.variance) : top.variance};
}

/// `power` is e^x. Past a shift of 1, e^t <= 1 + t + t^2 no longer holds, and only the variance is left.
inline Value exponential(Value x, double power) {
  const Ball ball = exp_of({x.mid, x.radius}, power);
  const double shift = x.variance + square(exponent_error(std::abs(x.mid)));
  const bool vanishes = (x.mid < -underflows) & (square(x.mid + underflows) > 49 * shift);
  const double variance =
      (shift < 0.25) & (power < safe_share * f32_max) ? square(power) * shift * (1 + 4 * shift) : infinity;
  const Value result{ball.mid, ball.radius, (vanishes ? 0 : variance) + square(flushed)};
  return either(x.mid == -infinity, {0}, either(x.mid != x.mid, unknown, result));
}

/// `power` is e^-x. The slope is s (1 - s), and changes by at most e^t over a shift t.
inline Value logistic(Value x, double power) {
  const Ball ball = sigmoid_of({x.mid, x.radius}, power);
  const double shift = x.variance + square(exponent_error(smaller(std::abs(x.mid), underflows)));
  const double moved = square(x.mid) > 2500 + 100 * shift ? 0 : 1;
  const double variance = shift < 0.25 ? square(ball.mid * (1 - ball.mid)) * shift * (1 + 4 * shift) : moved;
  const Value result{ball.mid, ball.radius, variance + square(ball.mid * (3 * u + division_error) + flushed)};
  return either(is_exactly_infinite(x), {x.mid > 0 ? 1.0 : 0.0}, either(x.mid != x.mid, unknown, result));
}

inline Value softplus_value(Value x, double logarithm) {
  const Ball ball = softplus_of({x.mid, x.radius}, logarithm);
  const double own = softplus_of({x.mid, 0}, logarithm).radius;
  return either(std::abs(x.mid) < infinity,
                {ball.mid, ball.radius, square(smaller(1, ball.mid)) * x.variance + own * own}, unknown);
}

/// __logf errs by 2^-21.41 (6.1 u) near one and by 3 ULPs elsewhere, and its argument may be rounded first. The slope
/// is largest at the low end. Where the error is too large for the first order, the radius stands for the deviation.
inline Value logarithm_of(Value x, double logarithm) {
  const bool is_linear = square(x.mid) > 49 * x.variance;
  const bool is_known = (x.mid >= flushed) & (is_linear | (x.mid > x.radius));
  const double moved = x.mid > x.radius ? x.radius / (x.mid - x.radius) : infinity;
  const Value result =
      with_error(logarithm, moved, is_linear ? x.variance / square(x.mid) : square(moved), 8 * u, 9 * u);
  return either((x.mid == 0) & (x.radius == 0), {-infinity}, either(is_known, result, unknown));
}

/// As x * rsqrt(x). A shift t moves the root by t / sqrt(x) at most, and never by more than sqrt(t).
inline Value root_of(Value x) {
  const double root = std::sqrt(x.mid);
  return with_error(root, smaller(x.radius / root, std::sqrt(x.radius)),
                    smaller(x.variance / (4 * x.mid), std::sqrt(x.variance)), 6 * u + division_error,
                    (x.mid == 0) | (x.mid >= flushed) ? flushed : 0x1p-63);
}

inline Value reciprocal_root_of(Value x) {
  const Ball ball = rsqrt_of({x.mid, x.radius});
  const double relative = x.variance * square(square(ball.mid)) / 4;
  const bool is_known = (x.mid >= flushed) & (x.mid < infinity) & (196 * relative < 1);
  // The midpoint stays, since a NaN there would demand one of the kernel.
  return either(is_known, {ball.mid, ball.radius, square(ball.mid) * (relative + square(4 * u + division_error))},
                {ball.mid, infinity, infinity});
}

/// __sinf and __cosf err by 2^-21.19 (7 u) up to pi. Past it they reduce the angle in f32, in turns, which rounds
/// twice.
inline Value wave(Value x, double value) {
  return with_error(value, x.radius, x.variance, 0.0, 8 * u + 4 * u * x.bound());
}

/// `slope` is erf'(x), and the second derivative is below 1. The coarsest erf in use is Abramowitz and Stegun's 7.1.26,
/// which errs by 1.5e-7 (2.6 u); its five f32 steps on terms up to 1.5, a division and an exp add 13 u.
inline Value error_function(Value x, double value, double slope) {
  const Value result = with_error(value, smaller((slope + x.radius) * x.radius, 2),
                                  (square(slope) + x.variance) * x.variance, 0, 16 * u);
  return either(x.mid != x.mid, unknown, result);
}

/// A function that never falls, and jumps. The result is centred on what a kernel can plausibly give, and a jump that
/// may be taken counts in full, however rarely it is.
template <class T, class Step>
ValueOf<T> stepped_within(ValueOf<T> x, T reach, Step step) {
  const T low = step(x.mid - reach);
  const T high = step(x.mid + reach);
  const T half = low == high ? T{} : (high - low) / 2;
  const T mid = low + half;
  const T radius = larger(step(x.mid + x.radius) - mid, mid - step(x.mid - x.radius));
  const ValueOf<T> open{T{} + not_a_number, T{} + infinity, T{} + infinity};
  return either((x.radius == 0) & (low == x.mid), ValueOf<T>{low},
                either(magnitude(mid) < infinity, ValueOf<T>{mid, radius, square(half)}, open));
}
template <class Step>
Value stepped(Value x, double deviations, Step step) {
  return stepped_within(x, deviations < infinity ? x.reach(deviations) : x.radius, step);
}

/// 1 where `a - b` passes the test, which can change only at zero.
template <class Test>
Value compared(Value a, Value b, double deviations, Test test) {
  const Value gap{a.mid == b.mid ? 0 : a.mid - b.mid, a.radius + b.radius, a.variance + b.variance};
  const double reach = gap.reach(deviations);
  const bool is_sure = (gap.radius == 0) | (std::abs(gap.mid) > gap.radius);
  const bool is_likely = is_sure | (std::abs(gap.mid) > reach);
  return either(is_likely, {test(gap.mid) ? 1.0 : 0.0, is_sure ? 0.0 : 1.0, 0}, {0.5, 0.5, 0.25});
}

/// A ball that holds both.
inline Value hull(Value a, Value b) {
  const double half = a.mid == b.mid ? 0 : (b.mid - a.mid) / 2;
  const Value both{a.mid + half, std::abs(half) + larger(a.radius, b.radius),
                   square(half) + larger(a.variance, b.variance)};
  return either(std::abs(half) < infinity, both, unknown);
}

inline Value selected(Value test, Value yes, Value no) {
  const Value chosen = either(test.mid != 0, yes, no);
  const Value other = either(test.mid != 0, no, yes);
  const double both = larger(chosen.radius, smaller(std::abs(other.mid - chosen.mid) + other.radius, infinity));
  return either(test.variance != 0, hull(yes, no),
                {chosen.mid, test.radius == 0 ? chosen.radius : both, chosen.variance});
}

/// Whether it is more than 7 deviations short of overflowing.
inline auto stays_within(Values x, double largest) {
  const Doubles room = safe_share * largest - magnitude(x.mid);
  return (room > 0) & (square(room) > 49 * x.variance);
}

/// A rounding that a kernel may leave out, or make on a multiple of the value, as an online softmax does. At any scale
/// it loses at most `share`, or half of the format's smallest value. The error is uniform, so its variance is a third
/// of that squared: 1.85 times what it averages over a binade.
inline Values maybe_rounded(Values x, double share, double smallest, double largest) {
  const Doubles endless = Doubles{} + infinity;
  const auto loss = [=](Doubles size) { return smaller(size, larger(share * size, Doubles{} + smallest / 2)); };
  const Values result{x.mid, x.bound() <= largest ? x.radius + loss(x.bound()) : endless,
                      stays_within(x, largest) ? x.variance + square(loss(magnitude(x.mid))) * (1.0 / 3) : endless};
  return either(is_exactly_infinite(x), x, or_very_low(result, largest));
}

/// Where no factor can move past the rounding, the ball's rounded ends bound it, with ties going outward. A value that
/// the format holds stays.
inline Values maybe_rounded_in_place(Values x, const Rounder& round) {
  const Doubles reach = x.radius + 0x1p-50 * x.bound();
  const Doubles radius = larger(round(x.mid + reach) - x.mid, larger(x.mid - round(x.mid - reach), x.radius));
  const Doubles variance = x.variance + smaller(square(radius), square(round.ulp(x.mid)) * (1.0 / 12));
  const auto fits = (radius == 0) | stays_within(x, round.largest());
  return or_very_low({x.mid, radius, fits ? variance : Doubles{} + infinity}, round.largest());
}

}  // namespace radiance::numerics
