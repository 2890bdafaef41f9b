#include "choices.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "radiance/reference/ranks.hpp"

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

// Calls visit(the row's number, its logits) on all cores. Whether every call said yes.
bool for_all_rows(const Frame& frame, Operand logits, const std::function<bool(Index, const Tile&)>& visit) {
  if (frame.effort() != Effort::screen || frame.input(logits).strides[1] != 1) return false;
  const Tile rows = frame.memory(logits(all, all));
  bool holds = true;
#pragma omp parallel for reduction(&& : holds) if (rows.rows * rows.columns > 2'000'000)
  for (Index row = 0; row < rows.rows; ++row) holds = holds && visit(row, part(rows, {row, 1}, {0, rows.columns}));
  return holds;
}

}  // namespace

bool chose_largest(const Frame& frame, Operand logits, Operand choices) {
  const Balls chosen = frame.observed(choices(all, all));
  return for_all_rows(frame, logits, [&](Index row, const Tile& values) {
    return are_largest(values, std::span(chosen.mid + row * chosen.columns, chosen.columns));
  });
}

std::optional<Tensor> largest_of_rows(const Frame& frame, Operand logits, Operand choices, bool takes_lowest) {
  std::vector<double> chosen = frame.call().output(choices)->values();
  const std::optional<Focus>& focus = frame.variation().focus;
  const bool holds = for_all_rows(frame, logits, [&](Index row, const Tile& values) {
    if (focus && row != focus->index[0]) return true;
    const std::optional<Index> first = first_largest(values);
    if (!first) return false;
    const auto value_at = [&](auto place) { return frame.input(logits).value({row, static_cast<Index>(place)}); };
    const bool is_within = chosen[row] >= 0 && chosen[row] < static_cast<double>(values.columns);
    if (takes_lowest || !is_within || value_at(chosen[row]) != value_at(*first))
      chosen[row] = static_cast<double>(*first);
    return true;
  });
  return holds ? std::optional(Tensor::from_values(Format::i64, {std::ssize(chosen)}, chosen)) : std::nullopt;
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
