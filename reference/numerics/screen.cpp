#include "radiance/reference/screen.hpp"

#include <array>

#include "loops.hpp"

namespace radiance {
namespace {

using namespace numerics;

// Most outputs are the rounded midpoint, which every ball allows. This pass shows that cheaply.
Screen glance(const double* observed, Row expected, Index count, const Rounder round, double* __restrict nearest) {
  double misrounded = 0;
  double unbounded = 0;
  double telling = 0;
  double inexact = 0;
  double error_squares = 0;
  double reference_squares = 0;
#pragma omp simd reduction(+ : misrounded, unbounded, telling, inexact, error_squares, reference_squares)
  for (Index i = 0; i < count; ++i) {
    const double mid = expected.mid[i];
    const bool is_bounded = std::abs(mid) + expected.radius[i] < infinity;
    const double error = observed[i] - mid;
    const bool counts = is_bounded & (std::abs(error) < infinity);
    nearest[i] = round(mid);
    misrounded += observed[i] != nearest[i] ? 1.0 : 0.0;
    unbounded += is_bounded ? 0.0 : 1.0;
    telling += std::abs(mid) - expected.radius[i] >= round.smallest() ? 1.0 : 0.0;
    inexact += expected.radius[i] != 0 ? 1.0 : 0.0;
    error_squares += counts ? error * error : 0.0;
    reference_squares += counts ? mid * mid : 0.0;
  }
  return {0, misrounded, unbounded, telling, inexact, error_squares, reference_squares};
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

// An output is the rounding of every value within half a ULP of it, taking the ULP on its side toward zero, which is
// the smaller. So it is inside if it needs less than the whole radius; only the others have their intervals worked out.
void look_closer(const double* observed, const double* nearest, Row expected, Index count, const Rounder round,
                 bool propagates_nan, Screen& result) {
  const double free_reach = round.reach() == 0.5 ? 0.5 : 0;
  double doubtful = 0;
  double radius_used = 0;
  double ulps = 0;
  double smallest = infinity;
  double largest = 0;
#pragma omp simd reduction(+ : doubtful) reduction(max : radius_used, ulps, largest) reduction(min : smallest)
  for (Index i = 0; i < count; ++i) {
    const double value = observed[i];
    const double size = std::abs(expected.mid[i]);
    const double error = std::abs(value - expected.mid[i]);
    const double used = (error - free_reach * round.ulp(value * 0x1.FFFFFFFFp-1)) / expected.radius[i];
    const bool differs = value != nearest[i];
    const bool is_off = differs & (error + expected.radius[i] < infinity);
    const double steps = std::abs(round.ordinal(value) - round.ordinal(nearest[i]));
    doubtful += (differs & !(used < 0.999)) ? 1.0 : 0.0;
    radius_used = std::max(radius_used, is_off ? smaller(used, 1) : 0.0);
    ulps = std::max(ulps, (is_off & (steps < infinity)) ? steps : 0.0);
    smallest = std::min(smallest, is_off ? size : infinity);
    largest = std::max(largest, is_off ? size : 0.0);
  }
  result.outside = doubtful > 0 ? count_outside(observed, expected, count, round, propagates_nan) : 0;
  result.radius_used = radius_used;
  result.ulps = ulps;
  result.smallest_misrounded = smallest;
  result.largest_misrounded = largest;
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
  error_squares += other.error_squares;
  reference_squares += other.reference_squares;
  radius_used = std::max(radius_used, other.radius_used);
  ulps = std::max(ulps, other.ulps);
  smallest_misrounded = std::min(smallest_misrounded, other.smallest_misrounded);
  largest_misrounded = std::max(largest_misrounded, other.largest_misrounded);
  return *this;
}

Screen screen(const Balls& observed, const Balls& expected, Narrow to, bool propagates_nan) {
  constexpr Index run = 512;
  std::array<double, run> nearest;
  const Rounder round(to);
  const double* const radius = expected.plausible != nullptr ? expected.plausible : expected.radius;
  Screen total;
  for (Index begin = 0; begin < expected.size(); begin += run) {
    const Index count = std::min(run, expected.size() - begin);
    const Row balls{expected.mid + begin, radius != nullptr ? radius + begin : zeros(count)};
    Screen part = glance(observed.mid + begin, balls, count, round, nearest.data());
    if (part.misrounded > 0)
      look_closer(observed.mid + begin, nearest.data(), balls, count, round, propagates_nan, part);
    total += part;
  }
  return total;
}

// The typical radius r is at least two deviations s of the error, which is past it with probability 0.046. The output
// shows that only if the error also crosses a rounding boundary, whose distance is uniform over one ULP; then the
// probability is E[(|error| - 2 s)+] / ULP = 0.017 s / ULP. The count below allows twice that.
Stragglers find_stragglers(const Balls& observed, const Balls& expected, Narrow to) {
  const Rounder round(to);
  Stragglers result;
  for (Index i = 0; i < expected.size(); ++i) {
    const double mid = expected.mid[i];
    const double radius = expected.typical[i];
    if (!(std::abs(mid) + expected.plausible[i] < infinity)) continue;
    result.expected += smaller(radius / (50 * round.ulp(mid)), 0.05);
    if (observed.mid[i] < round(mid - radius) || observed.mid[i] > round(mid + radius)) result.values.push_back(mid);
  }
  return result;
}

}  // namespace radiance
