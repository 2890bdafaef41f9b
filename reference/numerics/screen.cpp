#include "radiance/reference/screen.hpp"

#include <array>

#include "any_rounder.hpp"
#include "loops.hpp"

namespace radiance {
namespace {

using namespace numerics;

using Doubles = Lanes<double>;
constexpr Index lanes = width<double>;
constexpr Doubles zero{};
// Far above what flushing adds to any radius, and far below any value that matters.
constexpr double underflow = 0x1p-100;

double sum(Doubles values) {
  Doubles vectors[1] = {values};
  sum_each(vectors);
  return vectors[0][0];
}

// Most outputs are the rounded midpoint, which every ball allows. This pass shows that cheaply.
Screen glance(const double* observed, Row expected, Index count, const Rounder round, double* __restrict nearest) {
  const double nothing = std::max(round.smallest(), underflow);
  const double becomes_zero = round.reach() * round.smallest();
  Doubles misrounded{};
  Doubles bounded{};
  Doubles telling{};
  Doubles blind{};
  Doubles blind_squares{};
  Doubles inexact{};
  Doubles error_squares{};
  Doubles reference_squares{};
  for (Index i = 0; i < count; i += lanes) {
    const Doubles value = load_lanes<double>(observed + i);
    const Doubles mid = load_lanes<double>(expected.mid + i);
    const Doubles radius = load_lanes<double>(expected.radius + i);
    const Doubles bound = magnitude(mid) + radius;
    const Doubles error = value - mid;
    const Doubles rounded = round(mid);
    const auto counts = bound + magnitude(error) < infinity;
    store_lanes(nearest + i, rounded);
    misrounded = value != rounded ? misrounded + 1 : misrounded;
    bounded = bound < infinity ? bounded + 1 : bounded;
    const auto tells = magnitude(mid) - radius > becomes_zero;
    telling = tells ? telling + 1 : telling;
    const Doubles unseen = tells ? zero : bound;
    blind = unseen < nothing ? blind : blind + 1;
    blind_squares += unseen * unseen;
    inexact = radius != 0 ? inexact + 1 : inexact;
    error_squares = counts ? error_squares + error * error : error_squares;
    reference_squares = counts ? reference_squares + mid * mid : reference_squares;
  }
  return {.misrounded = sum(misrounded),
          .unbounded = static_cast<double>(count) - sum(bounded),
          .telling = sum(telling),
          .blind = sum(blind),
          .inexact = sum(inexact),
          .error_squares = sum(error_squares),
          .reference_squares = sum(reference_squares),
          .blind_squares = sum(blind_squares)};
}

double count_outside(const double* observed, Row expected, Index count, const Rounder round) {
  double outside = 0;
#pragma omp simd reduction(+ : outside)
  for (Index i = 0; i < count; ++i) {
    const double mid = expected.mid[i];
    const double radius = expected.radius[i];
    outside += (round(mid - radius) <= observed[i]) & (observed[i] <= round(mid + radius)) ? 0.0 : 1.0;
  }
  return outside;
}

// An output is the rounding of every value within half a ULP of it, taking the ULP on its side toward the midpoint. So
// it is inside if it needs less than the whole radius; only the others have their intervals worked out.
void look_closer(const double* observed, const double* nearest, Row expected, Index count, const Rounder round,
                 Screen& result) {
  const double free_reach = round.reach() == 0.5 ? 0.5 : 0;
  const Doubles endless = zero + infinity;
  Doubles doubt{};
  Doubles radius_used{};
  Doubles ulps{};
  Doubles smallest = endless;
  Doubles largest{};
  for (Index i = 0; i < count; i += lanes) {
    const Doubles value = load_lanes<double>(observed + i);
    const Doubles mid = load_lanes<double>(expected.mid + i);
    const Doubles radius = load_lanes<double>(expected.radius + i);
    const Doubles rounded = load_lanes<double>(nearest + i);
    const Doubles error = magnitude(value - mid);
    const Doubles side = (mid - value) * value > 0 ? value : value * 0x1.FFFFFFFFp-1;
    const Doubles used = smaller((error - free_reach * round.ulp(side)) / radius, zero + 1);
    const auto differs = value != rounded;
    const auto is_off = (differs ? error + radius : endless) < infinity;
    const Doubles steps = magnitude(rounded) < infinity ? round.distance(value, rounded) : zero;
    doubt = larger(differs ? used : zero, doubt);
    radius_used = larger(is_off ? used : zero, radius_used);
    ulps = larger(is_off ? steps : zero, ulps);
    smallest = smaller(is_off ? magnitude(mid) : endless, smallest);
    largest = larger(is_off ? magnitude(mid) : zero, largest);
  }
  result.outside = highest(doubt) < 0.999 ? 0 : count_outside(observed, expected, count, round);
  result.radius_used = highest(radius_used);
  result.ulps = highest(ulps);
  result.smallest_misrounded = -highest(-smallest);
  result.largest_misrounded = highest(largest);
}

bool is_bounded(Ball ball) { return ball.bound() < infinity || (ball.radius == 0 && !std::isnan(ball.mid)); }

// What each of some balls allows of an output, in any format.
class Allowed {
 public:
  Allowed(Row balls, Index count, Narrow to, bool propagates_nan)
      : balls_(balls),
        count_(count),
        round_(to),
        values_(accepted_values(balls.mid, balls.radius, count, to)),
        overflows_(info(to.format).specials == Specials::ieee && !to.saturates),
        propagates_nan_(propagates_nan && overflows_) {}

  double low(Index i) const { return values_.mid[i]; }
  double nearest(Index i) const { return values_.mid[count_ + i]; }
  double high(Index i) const { return values_.mid[2 * count_ + i]; }
  bool holds(Index i, double value) const {
    const Ball ball = balls_[i];
    if (!is_bounded(ball)) return !propagates_nan_ || std::isfinite(ball.mid) || !std::isfinite(value);
    if (std::isnan(value)) return round_.may_give_nan(ball);
    // Truncation stops short of an infinity, but keeps one.
    return (low(i) <= value && value <= high(i)) || (overflows_ && std::isinf(value) && value == ball.mid);
  }

 private:
  Row balls_;
  Index count_;
  AnyRounder round_;
  Balls values_;
  bool overflows_;  // To an infinity.
  bool propagates_nan_;
};

// The same figures as above, an element at a time: for the other formats, and for balls that are not all finite.
Screen screen_each(const double* observed, Row expected, Index count, Narrow to, bool propagates_nan) {
  const Allowed allowed(expected, count, to, propagates_nan);
  const double nothing = negligible(to.format);
  const double free_reach = to.rounding == Rounding::toward_zero ? 0 : 0.5;
  Screen found;
  for (Index i = 0; i < count; ++i) {
    const Ball ball = expected[i];
    const double value = observed[i];
    if (!allowed.holds(i, value)) ++found.outside;
    if (!is_bounded(ball)) {
      ++found.unbounded;
      ++found.blind;
      continue;
    }
    const double nearest = allowed.nearest(i);
    if (!allowed.holds(i, 0)) {
      ++found.telling;
    } else if (std::max(-allowed.low(i), allowed.high(i)) >= nothing) {
      ++found.blind;
      found.blind_squares += ball.bound() * ball.bound();
    }
    if (ball.radius != 0) ++found.inexact;
    if (value != nearest) ++found.misrounded;
    const double error = std::abs(value - ball.mid);
    if (!std::isfinite(error)) continue;
    found.error_squares += error * error;
    found.reference_squares += ball.mid * ball.mid;
    if (value == nearest) continue;
    const double side = (ball.mid - value) * value > 0 ? value : value * 0x1.FFFFFFFFp-1;
    found.radius_used =
        larger(smaller((error - free_reach * ulp(to.format, side)) / ball.radius, 1), found.radius_used);
    const auto steps = ulp_distance(to.format, encode(to.format, value), encode(to.format, nearest));
    if (std::isfinite(nearest)) found.ulps = std::max(found.ulps, static_cast<double>(steps.value_or(0)));
    found.smallest_misrounded = std::min(found.smallest_misrounded, std::abs(ball.mid));
    found.largest_misrounded = std::max(found.largest_misrounded, std::abs(ball.mid));
  }
  return found;
}

// Nearly all codes are their rounded midpoint. Only the others are taken an element at a time, and zeros stand in for
// them in the glance.
Screen screen_codes(const double* observed, Row expected, Index count, Narrow to, bool propagates_nan,
                    double* nearest) {
  // Below 2^41, the second has steps of 1.
  const Rounder round = is_float(to.format) ? Rounder(to).saturating() : Rounder(40, 0x1p40, 0x1p41, to.rounding);
  const Screen found = glance(observed, expected, count, round, nearest);
  if (found.misrounded + found.unbounded == 0) return found;
  const Balls plain = Balls::allocate(3, count, 1);
  const Balls rest = Balls::allocate(3, count, 1);
  const std::array arrays{observed, expected.mid, expected.radius};
  for (int i = 0; i < 3; ++i) std::copy_n(arrays[i], count, plain.mid + i * count);
  Index odd = 0;
  for (Index at = 0; at < count; ++at) {
    if (observed[at] == nearest[at] && expected[at].bound() < infinity) continue;
    for (int i = 0; i < 3; ++i) rest.mid[i * count + odd] = std::exchange(plain.mid[i * count + at], 0);
    ++odd;
  }
  return glance(plain.mid, {plain.mid + count, plain.mid + 2 * count}, count, round, nearest) +=
         screen_each(rest.mid, {rest.mid + count, rest.mid + 2 * count}, odd, to, propagates_nan);
}

}  // namespace

Balls accepted_values(const double* mid, const double* radius, Index count, Narrow to) {
  const double* const reach = radius != nullptr ? radius : zeros(count);
  Balls result = Balls::allocate(3, count, 1);
  const auto fill = [&](const auto round) {
    for (Index row = 0; row < 3; ++row) {
      double* const values = result.mid + row * count;
      const auto side = static_cast<double>(row - 1);
#pragma GCC ivdep
      for (Index i = 0; i < count; ++i) values[i] = round(row == 1 ? mid[i] : mid[i] + side * reach[i]);
    }
  };
  overflows_to_infinity(to) ? fill(Rounder(to)) : fill(AnyRounder(to));
  return result;
}

std::vector<Index> find_outside(const Balls& observed, const double* mid, const double* radius, Narrow to,
                                bool propagates_nan) {
  const Index count = observed.size();
  const Allowed allowed({mid, radius != nullptr ? radius : zeros(count)}, count, to, propagates_nan);
  std::vector<Index> outside;
  for (Index i = 0; i < count; ++i) {
    if (!allowed.holds(i, observed.mid[i])) outside.push_back(i);
  }
  return outside;
}

double negligible(Format format) { return std::max(ulp(format, 0), underflow); }

Screen& Screen::operator+=(const Screen& other) {
  outside += other.outside;
  misrounded += other.misrounded;
  unbounded += other.unbounded;
  telling += other.telling;
  blind += other.blind;
  inexact += other.inexact;
  untruncated += other.untruncated;
  error_squares += other.error_squares;
  reference_squares += other.reference_squares;
  blind_squares += other.blind_squares;
  radius_used = std::max(radius_used, other.radius_used);
  ulps = std::max(ulps, other.ulps);
  smallest_misrounded = std::min(smallest_misrounded, other.smallest_misrounded);
  largest_misrounded = std::max(largest_misrounded, other.largest_misrounded);
  return *this;
}

Screen screen(const Balls& observed, const Balls& expected, Narrow to, bool propagates_nan) {
  constexpr Index run = 1024;
  alignas(vector_bytes) std::array<double, run> nearest;
  const std::optional<Rounder> round = overflows_to_infinity(to) ? std::optional(Rounder(to)) : std::nullopt;
  Screen total;
  const auto add = [&](const double* values, Row balls, Index count) {
    Screen found = round ? glance(values, balls, count, *round, nearest.data()) : Screen();
    if (!round && to.format != Format::f64 && to.format != Format::e8m0) {
      found = screen_codes(values, balls, count, to, propagates_nan, nearest.data());
    } else if (!round || found.unbounded > 0) {
      found = screen_each(values, balls, count, to, propagates_nan);
    } else if (found.misrounded > 0) {
      look_closer(values, nearest.data(), balls, count, *round, found);
    }
    total += found;
  };
  const double* const radius = expected.plausible != nullptr ? expected.plausible : expected.radius;
  const Index whole = expected.size() / lanes * lanes;
  for (Index begin = 0; begin < whole; begin += run) {
    add(observed.mid + begin, {expected.mid + begin, radius != nullptr ? radius + begin : zeros(run)},
        std::min(run, whole - begin));
  }
  if (whole == expected.size()) return total;
  if (!round) {
    const Row rest{expected.mid + whole, radius != nullptr ? radius + whole : zeros(lanes)};
    return total += screen_each(observed.mid + whole, rest, expected.size() - whole, to, propagates_nan);
  }
  // Zeros fill the last vector. They are right, exact and tell nothing.
  double last[3][lanes] = {};
  std::copy(observed.mid + whole, observed.mid + expected.size(), last[0]);
  std::copy(expected.mid + whole, expected.mid + expected.size(), last[1]);
  if (radius != nullptr) std::copy(radius + whole, radius + expected.size(), last[2]);
  add(last[0], {last[1], last[2]}, lanes);
  return total;
}

std::vector<RowError> row_errors(const Balls& observed, const Balls& expected) {
  std::vector<RowError> result(expected.rows);
  const Index whole = expected.columns / width<double> * width<double>;
  for (Index row = 0; row < expected.rows; ++row) {
    const double* const values = observed.mid + row * expected.columns;
    const double* const mids = expected.mid + row * expected.columns;
    const auto add = [](auto value, auto mid, auto& error, auto& size, auto& along) {
      error += (value - mid) * (value - mid);
      size += mid * mid;
      along += (value - mid) * mid;
    };
    Lanes<double> sums[3] = {};
    for (Index i = 0; i < whole; i += width<double>)
      add(load_lanes<double>(values + i), load_lanes<double>(mids + i), sums[0], sums[1], sums[2]);
    sum_each(sums);
    RowError& found = result[row] = {sums[0][0], sums[0][1], sums[2 / width<double>][2 % width<double>]};
    for (Index i = whole; i < expected.columns; ++i) add(values[i], mids[i], found.error, found.size, found.along);
  }
  return result;
}

// The typical radius r is at least two deviations s of the error, which is past it with probability 0.046. The output
// shows that only if the error also crosses a rounding boundary, whose distance is uniform over one ULP; then the
// probability is E[(|error| - 2 s)+] / ULP = 0.017 s / ULP. The count below allows twice that.
Stragglers find_stragglers(const Balls& observed, const Balls& expected, Narrow to) {
  // A format that clamps piles its outputs up at the ends of its range, so this test does not hold for it.
  if (!overflows_to_infinity(to)) return {};
  const Rounder round(to);
  const Balls is_beyond = Balls::allocate(1, expected.size(), 1);
  double allowed = 0;
  double found = 0;
#pragma omp simd reduction(+ : allowed, found)
  for (Index i = 0; i < expected.size(); ++i) {
    const double mid = expected.mid[i];
    const double radius = expected.typical[i];
    const bool is_bounded = std::abs(mid) + expected.plausible[i] < infinity;
    const bool is_outside = (observed.mid[i] < round(mid - radius)) | (observed.mid[i] > round(mid + radius));
    allowed += is_bounded ? smaller(radius / (50 * round.ulp(mid)), 0.05) : 0.0;
    found += is_beyond.mid[i] = (is_bounded & is_outside) ? 1.0 : 0.0;
  }
  Stragglers result{allowed};
  for (Index i = 0; found > 0 && i < expected.size(); ++i) {
    if (is_beyond.mid[i] != 0) result.values.push_back(expected.mid[i]);
  }
  return result;
}

}  // namespace radiance
