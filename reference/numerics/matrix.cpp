#include "matrix.hpp"

#include <Eigen/Core>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "loops.hpp"

namespace radiance::numerics {
namespace {

template <class Scalar>
using MatrixOf = Eigen::Map<Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>;
using Matrix = MatrixOf<double>;

Matrix matrix(const Balls& balls) { return {balls.mid, balls.rows, balls.columns}; }
Eigen::Map<Eigen::ArrayXd> array(const Balls& balls) { return {balls.mid, balls.size()}; }

template <class Scalar>
void accumulate(MatrixOf<Scalar> destination, MatrixOf<Scalar> left, MatrixOf<Scalar> right, Transpose which) {
  if (which == Transpose::left) {
    destination.noalias() += left.transpose() * right;
  } else if (which == Transpose::right) {
    destination.noalias() += left * right.transpose();
  } else {
    destination.noalias() += left * right;
  }
}

struct FloatTile {
  FloatTile(Index rows, Index columns)
      : storage(Balls::allocate(1, ceil_div(rows * columns, 2), 1)),
        cells(new(storage.mid) float[rows * columns], rows, columns) {}

  Balls storage;
  MatrixOf<float> cells;
};

// A matrix unit aligns terms by their exponent fields, so a subnormal counts as its format's smallest normal value.
FloatTile in_f32(Magnitudes factor) {
  const Balls& balls = factor.balls;
  FloatTile tile(balls.rows, balls.columns);
  float* __restrict const to = tile.cells.data();
  const Index count = balls.size();
  if (balls.radius == nullptr && balls.subnormal_floor == 0) {
    for (Index i = 0; i < count; ++i) to[i] = std::abs(static_cast<float>(balls.mid[i]));
    return tile;
  }
  const Row x = cells_of(balls);
  const double floor = std::max(balls.subnormal_floor, flushed);
  for (Index i = 0; i < count; ++i) {
    const double bound = x[i].bound();
    to[i] = static_cast<float>((bound == 0 ? 0 : larger(floor, bound)) + factor.of_radius * x.radius[i]);
  }
  return tile;
}

// Intel's processors are a hundred times slower on subnormal results, which strong decay makes common.
class FlushingSubnormals {
#ifdef __SSE__
 public:
  FlushingSubnormals() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
  ~FlushingSubnormals() { _MM_SET_FLUSH_ZERO_MODE(before_); }

 private:
  unsigned before_ = _MM_GET_FLUSH_ZERO_MODE();
#endif
};

}  // namespace

void add_product(const Balls& destination, const Balls& left, const Balls& right, Transpose which) {
  accumulate(matrix(destination), matrix(left), matrix(right), which);
}

// A bound needs few digits, so this runs in f32, twice as fast. All terms are positive, so its roundings (two
// conversions and n operations, u each) are undone by one factor, and whatever was flushed by one addend.
Balls bound_product(Magnitudes left, Magnitudes right, Transpose which) {
  const auto terms = static_cast<double>(which == Transpose::left ? left.balls.rows : left.balls.columns);
  FloatTile sums(which == Transpose::left ? left.balls.columns : left.balls.rows,
                 which == Transpose::right ? right.balls.rows : right.balls.columns);
  sums.cells.setZero();
  const FloatTile left_tile = in_f32(left);
  const FloatTile right_tile = in_f32(right);
  {
    [[maybe_unused]] const FlushingSubnormals flushing;
    accumulate(sums.cells, left_tile.cells, right_tile.cells, which);
  }
  Balls result = Balls::allocate(sums.cells.rows(), sums.cells.cols(), 1);
  matrix(result) = sums.cells.cast<double>().array() * std::exp((terms + 3) * u) + terms * flushed;
  return result;
}

Balls radii(const Balls& balls) {
  Balls view = balls.midpoints();
  view.mid = balls.radius;
  view.subnormal_floor = flushed;
  return view;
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
