#include "loops.hpp"
#include "matrix.hpp"
#include "radiance/reference/leeway.hpp"
#include "radiance/reference/sums.hpp"

namespace radiance {

using namespace numerics;

// The most splits whose sum may run in 16 bits. cuBLAS was seen to make 31.
constexpr double splits_in_place = 32;

LongDot::LongDot(Index rows, Index columns, Accumulation accumulation)
    : accumulation_(accumulation),
      grain_(accumulation.exact_on_integers ? f32_max : 0),
      sum_(Balls::filled(rows, columns, 0)),
      magnitude_(Balls::filled(rows, columns, 0)),
      inherited_(Balls::filled(rows, columns, 0)),
      lowest_(Balls::filled(rows, columns, 0)),
      highest_(Balls::filled(rows, columns, 0)),
      area_(Balls::filled(rows, columns, 0)),
      squares_(Balls::filled(rows, columns, 0)) {
  if (leeway().share > 0 && !accumulation.partials)
    accumulation_.partials = leeway().floor > 0 ? Format::f16 : Format::bf16;
  if (accumulation_.partials) path_ = {Balls::filled(rows, columns, 0), Balls::filled(rows, columns, 0)};
}

void LongDot::add(const Balls& left, const Balls& right) {
  const auto [sums, sizes] = dots_with_magnitudes(left, right);
  const auto inherit = [&](const Balls& first, const Balls& second) {
    const BoundProduct more({first}, {second}, Transpose::right);
    for (Index i = 0; i < inherited_.size(); ++i) inherited_.mid[i] += more.cells()(i);
  };
  if (left.radius != nullptr) inherit(radii(left), right);
  if (right.radius != nullptr) inherit(left, radii(right));
  const auto cells = static_cast<std::size_t>(sums.size());
  add_stretch({sums.mid, cells}, {sizes.mid, cells}, left.columns, left.grain * right.grain);
  constexpr Index step = 32;
  for (Index first = 0; accumulation_.partials && first < left.columns; first += step) {
    const Span terms{first, std::min(step, left.columns - first)};
    const Dense<double> steps = product(dense(left).part(all, terms), dense(right).part(all, terms), Transpose::right);
    follow({steps.data, cells}, terms.count);
  }
}

void LongDot::follow(std::span<const double> sums, Index terms) {
  path_.longest_step = std::max(path_.longest_step, terms);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const double before = std::exchange(path_.sum.mid[i], path_.sum.mid[i] + sums[i]);
    path_.energy.mid[i] += static_cast<double>(terms) * (before * path_.sum.mid[i] + sums[i] * sums[i] / 3);
  }
}

void LongDot::add_summed(std::span<const double> sums, std::span<const double> magnitudes, Index terms, double grain) {
  add_stretch(sums, magnitudes, terms, grain);
  if (accumulation_.partials) follow(sums, terms);
}

void LongDot::add_stretch(std::span<const double> sums, std::span<const double> magnitudes, Index terms, double grain) {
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

// A reduction in place rounds the running sum after each split. This is the sum of those running sums' squares.
//  - In natural order the running sum has the mean square of the prefix sums. A step that rises to half its magnitudes
//    and falls again hides a third of that peak's square.
//  - Half as many splits are allowed in any order, as with atomics, where the mean square is that of the bridge,
//    sum^2 / 3 + norm^2 / 6.
double LongDot::running_squares(Index cell, double norm) const {
  const auto n = static_cast<double>(terms_);
  const double peak = magnitude_.mid[cell] * static_cast<double>(path_.longest_step) / (2 * n);
  const double in_order = path_.energy.mid[cell] / n + peak * peak / 3;
  const double in_any_order = sum_.mid[cell] * sum_.mid[cell] / 3 + norm * norm / 6;
  return splits_in_place * larger(in_order, in_any_order / 2);
}

// The typical radius with 16-bit partials: the drift of f32, and two deviations of the partials' noise. Rounding x has
// a variance of 0.18 (e x)^2 on average over a binade, where e is the unit roundoff.
//  - Contiguous partials, however many, have squares that sum to about norm^2 + sum^2.
//  - Where the terms mostly have one sign, partials are alike, and the running sums of one binade round alike. Up to
//    half of them share a binade, which multiplies their variance by as much.
//  - P splits shorten the f32 accumulators, and so what they visibly drift, by sqrt(P) at least. The noise grows as
//    that shrinks, so their sum is largest with one split or with all.
double LongDot::typical_with_partials(Index cell, double norm, double visible_drift) const {
  const double sum_square = sum_.mid[cell] * sum_.mid[cell];
  const auto noise = [&](double of_running_sums) {
    return ulp(*accumulation_.partials, 1) * std::sqrt(0.18 * (norm * norm + sum_square + of_running_sums));
  };
  const double alike = 2 * std::abs(sum_.mid[cell]) > magnitude_.mid[cell] ? splits_in_place / 2 : 1;
  return larger(visible_drift + noise(sum_square), visible_drift / 4 + noise(alike * running_squares(cell, norm)));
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
// In 16 bits, with unit roundoff e:
//  - A term is rounded with its partial, and again with each of up to P = 32 running sums. So the proven radius gains
//    ((1 + e)^(P + 1) - 1) S. The plausible one takes e S for the partials, and for the running sums e times the sum of
//    their magnitudes, which is at most sqrt(P) times their 2-norm. Both let every rounding lose its most, one way.
//  - An accumulator rounds each product and each sum, so a term meets n + 1 roundings. The plausible radius takes them
//    as noise on accumulators as large as R, the norm, or what one stretch hides. An accumulator that is 1 / e times a
//    term absorbs it, which is no noise: where the terms add up, it adds n e / 2 of the part that does not cancel.
Balls LongDot::total() const {
  const auto n = static_cast<double>(terms_);
  const double in_stretch = std::min(n, double{stretch});
  const std::optional<Format> narrowed = accumulation_.accumulator ? accumulation_.accumulator : accumulation_.partials;
  const bool has_partials = narrowed && !accumulation_.accumulator;
  const double roundoff = narrowed ? ulp(*narrowed, 1) / 2 : 0;
  const double splits = std::min(n, splits_in_place);
  const double growth = std::exp((1 + (has_partials ? splits : n)) * roundoff);
  const double largest = largest_finite(narrowed.value_or(Format::f32));
  const double floor = 2 * flushed * n + (narrowed ? n * ulp(*narrowed, 0) : 0);
  const double proven_error = sum_error(terms_) * growth + (growth - 1);
  const double grain = narrowed ? 0 : grain_;

  Balls result = Balls::allocate(sum_.rows, sum_.columns, 4);
  for (Index i = 0; i < result.size(); ++i) {
    const double magnitude = magnitude_.mid[i];
    const double range = highest_.mid[i] - lowest_.mid[i];
    const double hidden = in_stretch * magnitude / 4;
    const double norm = larger(std::sqrt(squares_.mid[i]), 1.57 * magnitude / std::sqrt(n));
    double narrowing = 0;
    double reach = magnitude;
    if (has_partials) {
      narrowing = growth * roundoff * (magnitude + std::sqrt(splits * running_squares(i, norm)));
      reach = growth * magnitude;
    } else if (narrowed) {
      const double peak = smaller(magnitude, range + norm + 2 * hidden / n);
      const double one_way = larger(std::abs(sum_.mid[i]) - 4 * 1.57 * magnitude / std::sqrt(n), 0);
      narrowing = 2 * std::sqrt(n) * roundoff * peak + std::min(n * roundoff / 2, 1.0) * one_way;
      reach = 2 * peak;
    }
    const double common = inherited_.mid[i] + floor;
    const double plausible = common + narrowing + u * (n * range + larger(2 * hidden, 2 * std::sqrt(n) * magnitude));
    const double accumulators = larger(area_.mid[i] + hidden, n * (std::abs(sum_.mid[i]) / 2 + 0.58 * norm));
    const double proven = sums_exactly(magnitude, grain) ? 0 : inherited_.mid[i] + proven_error * magnitude + floor;
    result.mid[i] = sum_.mid[i];
    result.radius[i] = (has_partials ? reach : magnitude) <= largest ? proven : infinity;
    result.plausible[i] = reach <= largest ? smaller(proven, plausible) : infinity;
    result.typical[i] = common + narrowing + u * (0.8 * accumulators + 3 * magnitude);
    if (!has_partials) continue;
    const double with_partials = typical_with_partials(i, norm, 0.8 * u * (accumulators - hidden));
    result.typical[i] = smaller(result.typical[i], common + with_partials + u * (0.8 * hidden + 3 * magnitude));
    // Losses that all point one way would hide a lost stretch of terms. So leeway ends at eight deviations, and covers
    // a truncated result.
    if (leeway().share == 0) continue;
    result.plausible[i] = smaller(result.plausible[i], 4 * result.typical[i]);
    for (double* radius : {result.radius, result.plausible, result.typical})
      radius[i] += 2 * roundoff * std::abs(result.mid[i]);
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
