#include "radiance/reference/screen.hpp"

#include <array>

#include "loops.hpp"

namespace radiance {
namespace {

using namespace numerics;

using Doubles = Lanes<double>;
constexpr Index lanes = width<double>;
constexpr Doubles zero{};

double sum(Doubles values) {
  Doubles vectors[1] = {values};
  sum_each(vectors);
  return vectors[0][0];
}

// Most outputs are the rounded midpoint, which every ball allows. This pass shows that cheaply.
Screen glance(const double* observed, Row expected, Index count, const Rounder round, double* __restrict nearest) {
  Doubles misrounded{};
  Doubles bounded{};
  Doubles telling{};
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
    telling = magnitude(mid) - radius >= round.smallest() ? telling + 1 : telling;
    inexact = radius != 0 ? inexact + 1 : inexact;
    error_squares = counts ? error_squares + error * error : error_squares;
    reference_squares = counts ? reference_squares + mid * mid : reference_squares;
  }
  return {.misrounded = sum(misrounded),
          .unbounded = static_cast<double>(count) - sum(bounded),
          .telling = sum(telling),
          .inexact = sum(inexact),
          .error_squares = sum(error_squares),
          .reference_squares = sum(reference_squares)};
}

double count_outside(const double* observed, Row expected, Index count, const Rounder round, bool propagates_nan) {
  const double swallowing_nan = propagates_nan ? 1 : 0;
  double outside = 0;
#pragma omp simd reduction(+ : outside)
  for (Index i = 0; i < count; ++i) {
    const double value = observed[i];
    const double mid = expected.mid[i];
    const double radius = expected.radius[i];
    const bool inside = (round(mid - radius) <= value) & (value <= round(mid + radius));
    const double swallowed = (!(std::abs(mid) < infinity) & (std::abs(value) < infinity)) ? swallowing_nan : 0.0;
    outside += std::abs(mid) + radius < infinity ? (inside ? 0.0 : 1.0) : swallowed;
  }
  return outside;
}

// An output is the rounding of every value within half a ULP of it, taking the ULP on its side toward the midpoint. So
// it is inside if it needs less than the whole radius; only the others have their intervals worked out.
void look_closer(const double* observed, const double* nearest, Row expected, Index count, const Rounder round,
                 bool propagates_nan, Screen& result) {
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
  result.outside = highest(doubt) < 0.999 ? 0 : count_outside(observed, expected, count, round, propagates_nan);
  result.radius_used = highest(radius_used);
  result.ulps = highest(ulps);
  result.smallest_misrounded = -highest(-smallest);
  result.largest_misrounded = highest(largest);
}

}  // namespace

Balls accepted_values(const double* mid, const double* radius, Index count, Narrow to) {
  const Rounder round(to);
  const double* const reach = radius != nullptr ? radius : zeros(count);
  Balls result = Balls::allocate(3, count, 1);
  for (Index row = 0; row < 3; ++row) {
    double* const values = result.mid + row * count;
    const auto side = static_cast<double>(row - 1);
#pragma GCC ivdep
    for (Index i = 0; i < count; ++i) values[i] = round(row == 1 ? mid[i] : mid[i] + side * reach[i]);
  }
  return result;
}

Screen& Screen::operator+=(const Screen& other) {
  outside += other.outside;
  misrounded += other.misrounded;
  unbounded += other.unbounded;
  telling += other.telling;
  inexact += other.inexact;
  untruncated += other.untruncated;
  error_squares += other.error_squares;
  reference_squares += other.reference_squares;
  radius_used = std::max(radius_used, other.radius_used);
  ulps = std::max(ulps, other.ulps);
  smallest_misrounded = std::min(smallest_misrounded, other.smallest_misrounded);
  largest_misrounded = std::max(largest_misrounded, other.largest_misrounded);
  return *this;
}

Screen screen(const Balls& observed, const Balls& expected, Narrow to, bool propagates_nan) {
  constexpr Index run = 1024;
  alignas(vector_bytes) std::array<double, run> nearest;
  const Rounder round(to);
  Screen total;
  const auto add = [&](const double* values, Row balls, Index count) {
    Screen found = glance(values, balls, count, round, nearest.data());
    if (found.misrounded > 0) look_closer(values, nearest.data(), balls, count, round, propagates_nan, found);
    total += found;
  };
  const double* const radius = expected.plausible != nullptr ? expected.plausible : expected.radius;
  const Index whole = expected.size() / lanes * lanes;
  for (Index begin = 0; begin < whole; begin += run) {
    add(observed.mid + begin, {expected.mid + begin, radius != nullptr ? radius + begin : zeros(run)},
        std::min(run, whole - begin));
  }
  if (whole == expected.size()) return total;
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
