// The loops that carry ball arithmetic over tiles.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "ball.hpp"

namespace radiance::numerics {

/// At least `count` zeros, to stand in for absent radii.
const double* zeros(Index count);

struct Row {
  const double* mid;
  const double* radius;

  Ball operator[](Index column) const { return {mid[column], radius[column]}; }
};

/// A row of `balls`, or its only row.
inline Row row_of(const Balls& balls, Index row) {
  const Index offset = balls.rows == 1 ? 0 : row * balls.columns;
  return {balls.mid + offset, balls.radius != nullptr ? balls.radius + offset : zeros(balls.columns)};
}

/// All cells as one row.
inline Row cells_of(const Balls& balls) {
  return {balls.mid, balls.radius != nullptr ? balls.radius : zeros(balls.size())};
}

/// Stores cell(i) at `offset + i`.
template <class Cell>
void store(const Balls& destination, Index offset, Index count, Cell cell) {
  double* const mid = destination.mid + offset;
  double* const radius = destination.radius + offset;
#pragma GCC ivdep
  for (Index i = 0; i < count; ++i) {
    const Ball ball = cell(i);
    mid[i] = ball.mid;
    radius[i] = ball.radius;
  }
}

template <class Function>
Balls map(const Balls& balls, Function function) {
  Balls result = Balls::allocate(balls.rows, balls.columns);
  const Row cells = cells_of(balls);
  store(result, 0, balls.size(), [=](Index i) { return function(cells[i]); });
  return result;
}

inline Index broadcast(Index left, Index right) {
  if (left != right && left != 1 && right != 1) throw std::logic_error("tiles do not broadcast");
  return left == 1 ? right : left;
}

template <class Function>
Balls zip(const Balls& left, const Balls& right, Function function) {
  Balls result = Balls::allocate(broadcast(left.rows, right.rows), broadcast(left.columns, right.columns));
  if (left.rows == right.rows && left.columns == right.columns) {
    store(result, 0, result.size(),
          [=, a = cells_of(left), b = cells_of(right)](Index i) { return function(a[i], b[i]); });
    return result;
  }
  const Index columns = result.columns;
  for (Index row = 0; row < result.rows; ++row) {
    const Row a = row_of(left, row);
    const Row b = row_of(right, row);
    if (left.columns < columns) {
      store(result, row * columns, columns, [=, one = a[0]](Index i) { return function(one, b[i]); });
    } else if (right.columns < columns) {
      store(result, row * columns, columns, [=, one = b[0]](Index i) { return function(a[i], one); });
    } else {
      store(result, row * columns, columns, [=](Index i) { return function(a[i], b[i]); });
    }
  }
  return result;
}

}  // namespace radiance::numerics
