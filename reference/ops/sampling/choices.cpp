#include "choices.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

namespace radiance::ops {
namespace {

// Makes the logit of rank `rank` tie with the next one, counting from 0 at the largest.
void tie(std::span<double> row, Index rank) {
  if (rank + 1 >= std::ssize(row)) return;
  std::vector<Index> order(row.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](Index expert) { return row[expert]; });
  row[order[rank + 1]] = row[order[rank]];
}

void make_hostile(Draw& draw, std::span<double> row, Index k) {
  Random& random = draw.random;
  // The first row stays finite, so that some output always tells right from wrong.
  switch (random.between(0, draw.index[0] == 0 ? 4 : 6)) {
    case 0:
      return tie(row, 0);
    case 1:
      return tie(row, k - 1);
    case 2:
      return std::fill(row.begin(), row.end(), row[0]);
    case 3:
      row[random.between(0, std::ssize(row) - 1)] = 100;
      return;
    case 4:
      // Unequal logits whose scores saturate, and so tie.
      for (double& logit : row) logit *= 20;
      return;
    default:
      const double special = random.chance(0.5) ? NAN : -HUGE_VAL;
      const double share = random.pick<double>({0.1, 0.9, 1});
      for (double& logit : row) logit = random.chance(share) ? special : logit;
  }
}

// A float's magnitude, with its sign, is ordered as an integer. A NaN comes out above infinity.
template <class Bits>
Bits rank_of(Bits bits, Bits infinity) {
  const auto size = static_cast<Bits>(bits & std::numeric_limits<Bits>::max());
  return static_cast<Bits>((bits < 0) & (size <= infinity) ? -size : size);
}

// Calls visit(row, its bits, those of infinity) on all cores. Whether every call said yes.
template <class Visit>
bool for_all_rows(const Tensor& rows, const Visit& visit) {
  const auto holds_in = [&]<class Bits>(Index row, Bits) {
    return visit(row, std::span(reinterpret_cast<const Bits*>(rows.address(Position{row})), rows.shape[1]),
                 static_cast<Bits>(encode(rows.format, HUGE_VAL)));
  };
  bool holds = true;
#pragma omp parallel for reduction(&& : holds) if (rows.size() > 500'000)
  for (Index row = 0; row < rows.shape[0]; ++row)
    holds = holds && (rows.format == Format::f32 ? holds_in(row, std::int32_t{0}) : holds_in(row, std::int16_t{0}));
  return holds;
}

template <class Bits>
bool are_largest(std::span<const Bits> row, std::span<const double> choices, Bits infinity) {
  // Each choice is struck off, so a repeated one is found as -inf.
  thread_local std::vector<Bits> room;
  room.resize(row.size());
  Bits* const ranks = room.data();
#pragma omp simd
  for (std::size_t i = 0; i < row.size(); ++i) ranks[i] = rank_of(row[i], infinity);
  Bits last = infinity;
  for (const double place : choices) {
    if (place < 0 || place >= static_cast<double>(row.size())) return false;
    const Bits rank = std::exchange(ranks[static_cast<Index>(place)], -infinity);
    if (rank <= -infinity || rank >= infinity) return false;
    last = std::min(last, rank);
  }
  Bits next = last;
#pragma omp simd reduction(max : next)
  for (std::size_t i = 0; i < row.size(); ++i) next = std::max(next, ranks[i]);
  return next == last;
}

}  // namespace

bool chose_largest(const Frame& frame, Operand logits, Operand choices) {
  const Tensor& rows = frame.input(logits);
  if (frame.effort() != Effort::screen || rows.strides[1] != 1) return false;
  std::vector<double> chosen = frame.call().output(choices)->values();
  const std::size_t count = chosen.size() / rows.shape[0];
  return for_all_rows(rows, [&](Index row, auto bits, auto infinity) {
    return are_largest(bits, std::span(chosen).subspan(row * count, count), infinity);
  });
}

std::optional<Tensor> largest_of_rows(const Frame& frame, Operand logits, Operand choices, bool takes_lowest) {
  const Tensor& rows = frame.input(logits);
  if (frame.effort() != Effort::screen || rows.strides[1] != 1) return std::nullopt;
  std::vector<double> chosen = frame.call().output(choices)->values();
  const std::optional<Focus>& focus = frame.variation().focus;
  const bool holds = for_all_rows(rows, [&]<class Bits>(Index row, std::span<const Bits> bits, Bits infinity) {
    if (focus && row != focus->index[0]) return true;
    auto top = std::numeric_limits<Bits>::min();
    auto near_top = bits.begin();
    for (std::size_t first = 0; first < bits.size(); first += 512) {
      Bits own = top;
#pragma omp simd reduction(max : own)
      for (std::size_t i = first; i < std::min(first + 512, bits.size()); ++i)
        own = std::max(own, rank_of(bits[i], infinity));
      if (std::exchange(top, own) < own) near_top = bits.begin() + first;
    }
    if (top <= -infinity || top >= infinity) return false;
    const auto is_top = [&](Bits each) { return rank_of(each, infinity) == top; };
    const bool is_within = chosen[row] >= 0 && chosen[row] < static_cast<double>(bits.size());
    if (takes_lowest || !is_within || !is_top(bits[static_cast<std::size_t>(chosen[row])]))
      chosen[row] = static_cast<double>(std::find_if(near_top, bits.end(), is_top) - bits.begin());
    return true;
  });
  return holds ? std::optional(Tensor::from_values(Format::i64, {rows.shape[0]}, chosen)) : std::nullopt;
}

Fill fill_logits(const std::function<Index(const Draw&)>& count) {
  return [=](Draw& draw, std::span<double> row) {
    const fills::Regime regime = fills::regime(draw);
    for (double& logit : row)
      logit = regime == fills::Regime::exact ? static_cast<double>(draw.random.between(-15, 15)) / 4
                                             : 2 * draw.random.normal();
    if (regime == fills::Regime::hostile) make_hostile(draw, row, count(draw));
    // Below any finite stand-in for -inf that f16 could hold.
    if (draw.settings.at("values") != "large" || draw.index[0] % 4 != 1) return;
    for (double& logit : row) logit = 512 * logit - 55000;
  };
}

Expression equals_chosen(Expression values, Expression chosen) {
  return elementwise(Kind::equal, {reshape(values, {values.extent(0), 1, -1}),
                                   reshape(gather(values, {-1}, {chosen}), {chosen.extent(0), -1, 1})});
}

// A choice that has m lower choices among its equals must be the one that has m of its equals below it.
Expression lowest_of_equals(Expression equals, Expression chosen) {
  const Expression own = reshape(chosen, {chosen.extent(0), -1, 1});
  const Expression others = reshape(chosen, {chosen.extent(0), 1, -1});
  // A NaN equals nothing but itself.
  equals = maximum(equals, elementwise(Kind::equal, {positions(*own.graph, equals.extent(-1)), own}));
  const Expression lower = sum(minimum(gather(equals, {-1}, {others}), others < own));
  return reshape(sum(along(Kind::running_sum, equals, -1) <= lower), chosen.shape());
}

}  // namespace radiance::ops
