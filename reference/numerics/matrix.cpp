#include "matrix.hpp"

#include <Eigen/Core>

namespace radiance::numerics {
namespace {

using Matrix = Eigen::Map<Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>;

Matrix matrix(const Balls& balls) { return {balls.mid, balls.rows, balls.columns}; }
Eigen::Map<Eigen::ArrayXd> array(const Balls& balls) { return {balls.mid, balls.size()}; }

}  // namespace

void add_product(const Balls& destination, const Balls& left, const Balls& right, Transpose which) {
  if (which == Transpose::left) {
    matrix(destination).noalias() += matrix(left).transpose() * matrix(right);
  } else if (which == Transpose::right) {
    matrix(destination).noalias() += matrix(left) * matrix(right).transpose();
  } else {
    matrix(destination).noalias() += matrix(left) * matrix(right);
  }
}

Balls product(const Balls& left, const Balls& right, Transpose which) {
  Balls result = Balls::filled(which == Transpose::left ? left.columns : left.rows,
                               which == Transpose::right ? right.rows : right.columns, 0);
  result.grain = 0;
  add_product(result, left, right, which);
  return result;
}

Balls invert_unit_lower(const Balls& strictly_lower) {
  const Index size = strictly_lower.rows;
  Balls result = Balls::allocate(size, size, 1);
  Matrix inverse = matrix(result);
  inverse.setIdentity();
  for (Index row = 1; row < size; ++row) {
    inverse.row(row).head(row).noalias() -= matrix(strictly_lower).row(row).head(row) * inverse.topLeftCorner(row, row);
  }
  return result;
}

void exp_in_place(const Balls& values) { array(values) = array(values).exp(); }
void log_in_place(const Balls& values) { array(values) = array(values).log(); }

}  // namespace radiance::numerics
