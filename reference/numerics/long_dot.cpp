#include "loops.hpp"
#include "matrix.hpp"
#include "radiance/reference/sums.hpp"

namespace radiance {

using namespace numerics;

LongDot::LongDot(Index rows, Index columns, Accumulation accumulation)
    : accumulation_(accumulation),
      grain_(accumulation.exact_on_integers ? f32_max : 0),
      sum_(Balls::filled(rows, columns, 0)),
      magnitude_(Balls::filled(rows, columns, 0)),
      inherited_(Balls::filled(rows, columns, 0)),
      lowest_(Balls::filled(rows, columns, 0)),
      highest_(Balls::filled(rows, columns, 0)),
      area_(Balls::filled(rows, columns, 0)),
      squares_(Balls::filled(rows, columns, 0)) {}

void LongDot::add(const Balls& left, const Balls& right) {
  const auto [sums, sizes] = dots_with_magnitudes(left, right);
  const auto inherit = [&](const Balls& first, const Balls& second) {
    const Balls more = bound_product({first}, {second}, Transpose::right);
    for (Index i = 0; i < more.size(); ++i) inherited_.mid[i] += more.mid[i];
  };
  if (left.radius != nullptr) inherit(radii(left), right);
  if (right.radius != nullptr) inherit(left, radii(right));
  const auto cells = static_cast<std::size_t>(sums.size());
  add_summed({sums.mid, cells}, {sizes.mid, cells}, left.columns, left.grain * right.grain);
}

void LongDot::add_summed(std::span<const double> sums, std::span<const double> magnitudes, Index terms, double grain) {
  terms_ += terms;
  grain_ = std::min(grain_, grain);
#pragma GCC ivdep
  for (std::size_t i = 0; i < sums.size(); ++i) {
    area_.mid[i] += static_cast<double>(terms) * (std::abs(sum_.mid[i]) + std::abs(sum_.mid[i] + sums[i])) / 2;
    squares_.mid[i] += sums[i] * sums[i];
    sum_.mid[i] += sums[i];
    magnitude_.mid[i] += magnitudes[i];
    lowest_.mid[i] = smaller(lowest_.mid[i], sum_.mid[i]);
    highest_.mid[i] = larger(highest_.mid[i], sum_.mid[i]);
  }
}

void LongDot::add_term(const Balls& term) {
  const Balls full = zip(sum_, term, [](Ball, Ball value) { return value; });
  const Balls sizes = map(full, [](Ball value) { return Ball{value.bound(), 0}; });
  for (Index i = 0; i < full.size(); ++i) inherited_.mid[i] += full.radius[i];
  const auto cells = static_cast<std::size_t>(full.size());
  add_summed({full.mid, cells}, {sizes.mid, cells}, 1, term.grain);
}

// The proven radius lets every partial sum be as large as S, the sum of magnitudes. The other two take them as they
// are. Of n terms, the prefix sums are known at the end of each stretch. Within one they may rise and fall unseen, by
// a quarter of its magnitudes on average, so the accumulators hide up to H = min(n, stretch) S / 4 in all.
//
// The plausible radius, with R the range of the prefix sums, which bounds the sum of any contiguous split:
//  - Drift. An addition that truncates or absorbs loses on average under half a ULP of its accumulator, which is
//    u times its size. So u (n R + 2 H) covers n such losses, all in one direction, with room for H's own scatter.
//  - Noise. An order that splits by lane can meet partial sums up to S. Rounding those to nearest gives n errors with
//    a deviation of 0.24 sqrt(n) u S at worst, and 2 sqrt(n) u S is eight deviations. It also covers the drift of
//    lanes whose signs are random. An order has this or the hidden drift, not both.
//
// The typical radius serves a test over the whole tensor, so it may be passed now and then. Truncation loses at most
// 0.75 u of the accumulator per term, averaged over its growth; 0.8 leaves a little room. In natural order the
// accumulators are the prefix sums. In any other they follow a bridge from 0 to the sum, whose mean is half the sum
// give or take 0.29 times the terms' 2-norm, and two such deviations are allowed. The stretches' sums estimate that
// norm, and for normal factors it is 1.57 S / sqrt(n).
//
// 16-bit partials, rounded once or twice, add their proven error. A 16-bit accumulator adds n roundings of
// accumulators as large as R, the norm, or what one stretch hides.
Balls LongDot::total() const {
  const auto n = static_cast<double>(terms_);
  const double in_stretch = std::min(n, double{stretch});
  const std::optional<Format> narrowed = accumulation_.accumulator ? accumulation_.accumulator : accumulation_.partials;
  const double roundoff = narrowed ? ulp(*narrowed, 1) / 2 : 0;
  const double narrowing_error = std::expm1((accumulation_.accumulator ? n : 2) * roundoff);
  const double largest = largest_finite(narrowed.value_or(Format::f32));
  const double floor = 2 * flushed * n + (narrowed ? n * ulp(*narrowed, 0) : 0);
  const double proven_error = sum_error(terms_) + narrowing_error;
  const double grain = narrowed ? 0 : grain_;

  Balls result = Balls::allocate(sum_.rows, sum_.columns, 4);
  for (Index i = 0; i < result.size(); ++i) {
    const double magnitude = magnitude_.mid[i];
    const double range = highest_.mid[i] - lowest_.mid[i];
    const double hidden = in_stretch * magnitude / 4;
    const double norm = larger(std::sqrt(squares_.mid[i]), 1.57 * magnitude / std::sqrt(n));
    const double peak = smaller(magnitude, range + norm + 2 * hidden / n);
    const double narrowing =
        accumulation_.accumulator ? 2 * std::sqrt(n) * roundoff * peak : narrowing_error * magnitude;
    const double common = inherited_.mid[i] + narrowing + floor;
    const double plausible = common + u * (n * range + larger(2 * hidden, 2 * std::sqrt(n) * magnitude));
    const double accumulators = larger(area_.mid[i] + hidden, n * (std::abs(sum_.mid[i]) / 2 + 0.58 * norm));
    const double proven = sums_exactly(magnitude, grain) ? 0 : inherited_.mid[i] + proven_error * magnitude + floor;
    const double reach = accumulation_.accumulator ? 2 * peak : magnitude;
    result.mid[i] = sum_.mid[i];
    result.radius[i] = magnitude <= largest ? proven : infinity;
    result.plausible[i] = reach <= largest ? smaller(proven, plausible) : infinity;
    result.typical[i] = common + u * (0.8 * accumulators + 3 * magnitude);
  }
  return result;
}

Balls through_each_radius(const Balls& total, const std::function<Balls(const Balls&)>& operations) {
  Balls result = Balls::allocate(total.rows, total.columns, 4);
  Balls input = total.midpoints();
  std::copy_n(operations(input).mid, result.size(), result.mid);
  for (double* Balls::* const radius : {&Balls::radius, &Balls::plausible, &Balls::typical}) {
    input.radius = total.*radius;
    const Balls output = operations(input);
    for (Index i = 0; i < result.size(); ++i)
      (result.*radius)[i] = std::abs(output.mid[i] - result.mid[i]) + output.radius[i];
  }
  return result;
}

}  // namespace radiance
