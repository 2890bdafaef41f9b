#include "matrix.hpp"

#include <Eigen/Core>
#include <array>
#include <cstring>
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

// One vector register.
constexpr Index width = std::max(EIGEN_MAX_STATIC_ALIGN_BYTES, 16) / sizeof(double);
using Lanes = double __attribute__((vector_size(width * sizeof(double))));
using LaneBits = std::int64_t __attribute__((vector_size(sizeof(Lanes))));

Lanes load_lanes(const double* values) {
  Lanes lanes;
  std::memcpy(&lanes, values, sizeof lanes);
  return lanes;
}
Lanes magnitude(Lanes lanes) {
  return std::bit_cast<Lanes>(std::bit_cast<LaneBits>(lanes) & std::numeric_limits<std::int64_t>::max());
}
double lane_sum(Lanes lanes) {
  return Eigen::Array<double, width, 1>(std::bit_cast<std::array<double, width>>(lanes).data()).sum();
}

// Eigen's product packs both factors first, which costs as much as the arithmetic if one has only a few rows. This
// takes the rows where they lie, in blocks that fill the registers. Rows past the end repeat the last.
void dots_of_few_rows(const Balls& few, const Balls& many, const Balls& sums, const Balls& sizes) {
  constexpr Index height = 3;
  constexpr Index breadth = width == 8 ? 3 : 1;
  const auto row = [](const Balls& rows, Index index) {
    return rows.mid + std::min(index, rows.rows - 1) * rows.columns;
  };
  for (Index j = 0; j < many.rows; j += breadth) {
    for (Index i = 0; i < few.rows; i += height) {
      Lanes sum[height * breadth] = {};
      Lanes size[height * breadth] = {};
      const double* rows[height + breadth];
      for (Index r = 0; r < height + breadth; ++r) rows[r] = r < height ? row(few, i + r) : row(many, j + r - height);
      for (Index k = 0, end = few.columns; k < end; k += width) {
#pragma GCC unroll 12
        for (Index cell = 0; cell < height * breadth; ++cell) {
          const Lanes left = load_lanes(rows[cell % height] + k);
          const Lanes right = load_lanes(rows[height + cell / height] + k);
          sum[cell] += left * right;
          size[cell] += magnitude(left) * magnitude(right);
        }
      }
#pragma GCC unroll 12
      for (Index cell = 0; cell < height * breadth; ++cell) {
        const Index place =
            std::min(i + cell % height, few.rows - 1) * many.rows + std::min(j + cell / height, many.rows - 1);
        sums.mid[place] = lane_sum(sum[cell]);
        sizes.mid[place] = lane_sum(size[cell]);
      }
    }
  }
}

}  // namespace

void add_product(const Balls& destination, const Balls& left, const Balls& right, Transpose which) {
  accumulate(matrix(destination), matrix(left), matrix(right), which);
}

void add_rough_product(const Balls& destination, const Balls& left, const Balls& right, Transpose which) {
  [[maybe_unused]] const FlushingSubnormals flushing;
  FloatTile sums(destination.rows, destination.columns);
  FloatTile left_tile(left.rows, left.columns);
  FloatTile right_tile(right.rows, right.columns);
  sums.cells.setZero();
  left_tile.cells = matrix(left).cast<float>();
  right_tile.cells = matrix(right).cast<float>();
  accumulate(sums.cells, left_tile.cells, right_tile.cells, which);
  matrix(destination) += sums.cells.cast<double>();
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

std::pair<Balls, Balls> dots_with_magnitudes(const Balls& left, const Balls& right) {
  const auto is_plain = [](const Balls& balls) { return balls.radius == nullptr && balls.subnormal_floor == 0; };
  if (left.rows > 24 || left.columns % width != 0 || !is_plain(left) || !is_plain(right)) {
    return {product(left, right, Transpose::right), bound_product({left}, {right}, Transpose::right)};
  }
  std::pair result{Balls::allocate(left.rows, right.rows, 1), Balls::allocate(left.rows, right.rows, 1)};
  dots_of_few_rows(left, right, result.first, result.second);
  return result;
}

Balls radii(const Balls& balls) {
  Balls view = balls.midpoints();
  view.mid = balls.radius;
  view.subnormal_floor = flushed;
  return view;
}

Balls zeros_for(const Balls& left, const Balls& right, Transpose which) {
  Balls result = Balls::filled(which == Transpose::left ? left.columns : left.rows,
                               which == Transpose::right ? right.rows : right.columns, 0);
  result.grain = 0;
  return result;
}

Balls product(const Balls& left, const Balls& right, Transpose which) {
  Balls result = zeros_for(left, right, which);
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
