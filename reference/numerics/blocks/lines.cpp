// Nodes that work along the last axis: sums, maxima, softmax and choices of the largest.
#include <algorithm>

#include "../matrix.hpp"
#include "radiance/reference/sums.hpp"
#include "rules.hpp"

namespace radiance::numerics {
namespace {

struct Terms {
  double count = 0;
  double sum = 0;
  double magnitude = 0;
  double radius = 0;
  double variance = 0;
};

// The proven bound lets every partial sum be as large as S, the sum of magnitudes, and every error point one way. The
// variance takes n roundings to nearest of partial sums up to S, which give 0.5 sqrt(n) u S at most. Equal terms round
// alike, and a sum of one sign drifts if it truncates, by up to n u |sum| in all; that counts as six deviations.
Value total_of(const Terms& terms) {
  const double n = terms.count;
  if (n <= 1) return {terms.sum, terms.radius, terms.variance};
  const double largest = terms.magnitude + terms.radius;
  const double floor = largest == 0 ? 0 : 2 * flushed * n;
  const double own = n * square(u * terms.magnitude) / 4 + square(n * u * terms.sum / 6) + floor * floor;
  return {terms.sum, unless_overflow(terms.radius + sum_error(static_cast<Index>(n)) * largest + floor, largest),
          unless_overflow(terms.variance + own, terms.magnitude)};
}

bool has_grain(const double* values, Index count, double magnitude) {
  // Every partial sum of multiples of this fits in 24 bits. Adding the shift drops all that is finer.
  const double grain = binade_within(magnitude, flushed, f32_max) * 0x1p-23;
  const double shift = grain * 0x1.8p52;
  return sums_exactly(magnitude, grain) &&
         std::all_of(values, values + count, [=](double value) { return (value + shift) - shift == value; });
}

Value sum_of(Run x, Index count, const Node& node, Arithmetic arithmetic) {
  const auto [sum, magnitude, radius, variance] = sums_over<4>(count, [=]<class T>(Index i, T) {
    const ValueOf<T> term = x.at<T>(i);
    return std::array{term.mid, numerics::magnitude(term.mid), term.radius, term.variance};
  });
  if (node.is_integer) return magnitude < 0x1p53 ? Value{sum, radius, variance} : unknown;
  if (arithmetic.sums_as_given && radius == 0 && has_grain(x.mid, count, magnitude)) return {sum};
  return total_of({static_cast<double>(count), sum, magnitude, radius, variance});
}

void running_sums_of(Run x, Index count, const Node& node, const Block& result, Index offset) {
  Terms terms;
  for (Index i = 0; i < count; ++i) {
    terms = {terms.count + 1, terms.sum + x.mid[i], terms.magnitude + std::abs(x.mid[i]), terms.radius + x.radius[i],
             terms.variance + x.variance[i]};
    put(result, offset + i, node.is_integer ? Value{terms.sum, terms.radius, terms.variance} : total_of(terms));
  }
}

// The largest of each of the results of terms(i, T()), as `sums_over` adds them. None is below `least` or a NaN.
template <std::size_t Count, class Terms>
[[gnu::flatten]] std::array<double, Count> maxima_over(Index count, double least, Terms terms) {
  std::array<Doubles, Count> partial;
  partial.fill(Doubles{} + least);
  const auto raise = [](auto& to, const auto& next) {
#pragma GCC unroll 4
    for (std::size_t k = 0; k < Count; ++k) to[k] = larger(next[k], to[k]);
  };
  Index i = 0;
  for (; i + width<double> <= count; i += width<double>) raise(partial, terms(i, Doubles()));
  std::array<double, Count> maxima;
  std::ranges::transform(partial, maxima.begin(), [](Doubles lanes) { return highest(lanes); });
  for (; i < count; ++i) raise(maxima, terms(i, 0.0));
  return maxima;
}

// NaN if any midpoint is.
double largest_midpoint(Run x, Index count) {
  const auto [top, nans] = maxima_over<2>(count, -infinity, [=]<class T>(Index i, T) {
    const T mid = load_as<T>(x.mid + i);
    return std::array{mid, mid <= infinity ? T{} : T{} + 1};
  });
  return nans > 0 ? not_a_number : top;
}

// A value whose rank is that of `mid` stays within the largest error of those that can take its place.
Value at_rank_of(double mid, Run x, Index count, double deviations) {
  const auto [radius, variance] = maxima_over<2>(count, 0, [=]<class T>(Index i, T) {
    const ValueOf<T> other = x.at<T>(i);
    const T gap = other.mid == mid ? T{} : magnitude(other.mid - mid);
    const T competing = square(gap) > square(deviations) * other.variance ? T{} : other.variance;
    return std::array{other.radius - gap, gap < infinity ? competing : T{}};
  });
  return mid == mid ? Value{mid, radius, variance} : unknown;
}

// With t the shift of each score, its own and that of exp, p changes by a factor e^t / sum(p e^t). For t <= 1,
// e^t - 1 <= t + t^2 =: s, so the factor is within (s + m) / (1 - m) of one, where m = sum(p s). To first order the
// change is t - sum(p t), in which a dominant score's own error cancels. A kernel that folds a factor into the exponent
// rounds the score and the maximum apart. One that goes block by block rescales less often than it adds.
void softmax_of(Run x, Index count, const Block& result, Index offset) {
  const double top = largest_midpoint(x, count);
  double* const powers = result.mid + offset;
  double* const shifts = result.radius + offset;
  double* const variances = result.variance + offset;
  for (Index i = 0; i < count; ++i) powers[i] = exponent(x.mid[i] - top);
  exp_in_place({powers, powers + count});
  const auto [total, moved, shared] = sums_over<3>(count, [=]<class T>(Index i, T) {
    const ValueOf<T> score = x.at<T>(i);
    const T zero{};
    const T own = exponent_error(magnitude(score.mid) + std::abs(top));
    const T reach = score.radius + own;
    const T noise = score.variance + own * own;
    const T room = top - score.mid - underflows;
    const auto is_masked = score.mid == -infinity;
    const auto vanishes = is_masked | ((room > 0) & (square(room) > 49 * noise));
    const T power = vanishes ? zero : load_as<T>(powers + i);
    const T bounded = reach <= 1 ? reach * (1 + reach) : zero + infinity;
    const T shift = is_masked | (room > reach) ? zero : vanishes ? zero + infinity : bounded;
    const T variance = vanishes ? zero : noise < 1 ? noise * (1 + 4 * noise) : zero + infinity;
    store_lanes(powers + i, power);
    store_lanes(shifts + i, shift);
    store_lanes(variances + i, variance);
    return std::array{power, power * shift, square(power) * variance};
  });
  const Value sum = total_of({static_cast<double>(count), total, total, 0, 0});
  const double share = std::abs(top) < infinity ? 1 / total : not_a_number;
  const double mean = (moved + sum.radius) * share;
  const double growth = mean < 1 ? 1 / (1 - mean) : infinity;
  const double common = (shared + sum.variance) * square(share);
  store(result, offset, count, [=](Index i) {
    const double p = powers[i] * share;
    return with_error(p, p * (shifts[i] + mean) * growth, square(p) * (variances[i] * (1 - 2 * p) + common),
                      division_error + 2 * u);
  });
}

// Nothing checks the variance of a score, so twice its usual reach is allowed.
std::pair<double, double> range_of(Value score, double deviations) {
  const double reach = (score.radius == 0) | (score.mid == -infinity) ? 0 : score.reach(2 * deviations);
  return {larger(score.mid - reach, -infinity), smaller(score.mid + reach, infinity)};
}

// They are distinct positions, and no ball that comes later lies wholly above one of theirs.
bool is_legal_choice(Run x, Index count, std::span<const double> chosen, bool is_sorted, double deviations) {
  if (!std::ranges::all_of(chosen, [&](double index) { return index >= 0 && index < static_cast<double>(count); }))
    return false;
  Shape ends(chosen.begin(), chosen.end());
  std::ranges::sort(ends);
  if (std::ranges::adjacent_find(ends) != ends.end()) return false;
  ends.push_back(count);
  double later = -infinity;
  for (Index begin = 0; const Index end : ends) {
#pragma omp simd reduction(max : later)
    for (Index i = begin; i < end; ++i) later = larger(range_of(x[i], deviations).first, later);
    begin = end + 1;
  }
  for (Index rank = std::ssize(chosen) - 1; rank >= 0; --rank) {
    const auto [low, high] = range_of(x[static_cast<Index>(chosen[rank])], deviations);
    if (high < later) return false;
    if (is_sorted) later = std::max(later, low);
  }
  return true;
}

// The places of the `wanted` largest scores, in order. As in torch, NaN is the largest.
Shape ranking_of(Run x, Index count, Index wanted) {
  std::vector<std::pair<double, Index>> best;
  double bar = not_a_number;
  for (Index i = 0; i < count && wanted > 0; ++i) {
    if (const double key = -smaller(x.mid[i], infinity); !(key >= bar)) best.emplace_back(key, i);
    if (std::ssize(best) < 2 * wanted) continue;
    std::ranges::nth_element(best, best.begin() + wanted - 1);
    best.resize(wanted);
    bar = best.back().first;
  }
  std::ranges::sort(best);
  Shape order(wanted);
  for (Index rank = 0; rank < wanted; ++rank) order[rank] = best[rank].second;
  return order;
}

// An index that could be another is a ball around every position.
void write_indices(Run x, Index count, const Shape& order, double deviations, const Block& result, Index offset) {
  const auto range = [&](Index place) { return range_of(x[place], deviations); };
  std::vector<bool> is_ranked(count);
  for (const Index place : order) is_ranked[place] = true;
  double highest = -infinity;
  for (Index i = 0; i < count; ++i) highest = is_ranked[i] ? highest : std::max(highest, range(i).second);
  std::vector<double> later(order.size());
  for (Index rank = std::ssize(order) - 1; rank >= 0; --rank)
    later[rank] = std::exchange(highest, std::max(highest, range(order[rank]).second));
  const double centre = static_cast<double>(count - 1) / 2;
  double lowest = infinity;
  for (Index rank = 0; rank < std::ssize(order); ++rank) {
    const auto [low, high] = range(order[rank]);
    const bool is_sure = (rank == 0 || high < lowest) && (low > later[rank] || rank + 1 == count);
    put(result, offset + rank,
        is_sure ? Value{static_cast<double>(order[rank])} : Value{centre, centre, square(centre)});
    lowest = std::min(lowest, low);
  }
}

void choose(const Node& node, Run x, Index count, const double* chosen, double deviations, const Block& result,
            Index offset) {
  const Index wanted = node.integers[0];
  if (node.kind == Kind::selection &&
      is_legal_choice(x, count, {chosen, chosen + wanted}, node.integers[1] != 0, deviations)) {
    for (Index rank = 0; rank < wanted; ++rank) {
      const bool is_open = range_of(x[static_cast<Index>(chosen[rank])], deviations) == std::pair(-infinity, infinity);
      put(result, offset + rank, {chosen[rank], is_open ? infinity : 0, is_open ? infinity : 0});
    }
    return;
  }
  const Shape ranking = ranking_of(x, count, wanted);
  if (node.kind == Kind::top_indices) return write_indices(x, count, ranking, deviations, result, offset);
  if (node.kind == Kind::selection) {
    for (Index rank = 0; rank < wanted; ++rank) put(result, offset + rank, {static_cast<double>(ranking[rank])});
    return;
  }
  // No value of any rank moves further than the furthest that any of them does. That spares a long sort its square.
  Value widest{0};
  for (Index i = 0; i < count; ++i)
    widest = {0, larger(x.radius[i], widest.radius), larger(x.variance[i], widest.variance)};
  for (Index rank = 0; rank < wanted; ++rank) {
    const double mid = x.mid[ranking[rank]];
    const bool is_short = wanted <= 64 && widest.radius > 0;
    put(result, offset + rank,
        is_short ? at_rank_of(mid, x, count, deviations) : Value{mid, widest.radius, widest.variance});
  }
}

}  // namespace

Block apply_along_lines(const Node& node, std::span<const Block> arguments, const Box& box, Arithmetic arithmetic) {
  const int last = box.rank - 1;
  const Box lines = box.with(last, {0, node.shape[last]});
  const Index count = arguments[0].box.count[last];
  const Block source = count > 0 ? dense(arguments[0]) : Block::allocate(arguments[0].box, true);
  const Block chosen = node.kind == Kind::selection ? dense(arguments[1]) : Block();
  const bool is_exact = source.radius == nullptr && (node.kind == Kind::max || node.kind == Kind::top_values);
  const Block result = Block::allocate(lines, is_exact);
  for (Index line = 0, offset = 0; offset < lines.size(); ++line, offset += node.shape[last]) {
    const Run x = run_of(source, line * count, count);
    if (node.kind == Kind::sum) {
      put(result, offset, sum_of(x, count, node, arithmetic));
    } else if (node.kind == Kind::max) {
      const double top = largest_midpoint(x, count);
      put(result, offset, is_exact ? Value{top} : at_rank_of(top, x, count, arithmetic.deviations));
    } else if (node.kind == Kind::running_sum) {
      running_sums_of(x, count, node, result, offset);
    } else if (node.kind == Kind::softmax) {
      softmax_of(x, count, result, offset);
    } else {
      choose(node, x, count, chosen.mid != nullptr ? chosen.mid + offset : nullptr, arithmetic.deviations, result,
             offset);
    }
  }
  Block part = result.part(box);
  // Exact indices let the nodes that follow take their short paths.
  if (node.is_integer && result.radius != nullptr &&
      std::all_of(result.radius, result.radius + lines.size(), [](double radius) { return radius == 0; }))
    part.radius = part.variance = nullptr;
  return part;
}

}  // namespace radiance::numerics
