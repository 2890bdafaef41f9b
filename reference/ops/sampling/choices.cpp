#include "choices.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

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

}  // namespace

Fill fill_logits(const std::function<Index(const Draw&)>& count) {
  return [=](Draw& draw, std::span<double> row) {
    const fills::Regime regime = fills::regime(draw);
    for (double& logit : row)
      logit = regime == fills::Regime::exact ? static_cast<double>(draw.random.between(-15, 15)) / 4
                                             : 2 * draw.random.normal();
    if (regime == fills::Regime::hostile) make_hostile(draw, row, count(draw));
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
