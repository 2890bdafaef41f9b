#include "matrix.hpp"

#include <Eigen/Core>

#include "lanes.hpp"
#include "loops.hpp"

namespace radiance::numerics {
namespace {

Eigen::Map<Eigen::ArrayXd> array(std::span<double> values) { return {values.data(), std::ssize(values)}; }

// A matrix unit aligns terms by their exponent fields, so a subnormal counts as its format's smallest normal value.
Dense<float> in_f32(Magnitudes factor) {
  const Balls& balls = factor.balls;
  Dense<float> tile = Dense<float>::allocate(balls.rows, balls.columns);
  float* __restrict const to = tile.data;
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

// If one factor has only a few rows, converting the other costs more than its magnitudes do in fp64. Rows past the end
// repeat the last.
void dots_of_few_rows(const Balls& few, const Balls& many, const Balls& sums, const Balls& sizes) {
  constexpr Index height = 3;
  constexpr Index breadth = vector_registers == 32 ? 3 : 1;
  constexpr Index cells = height * breadth;
  const auto row = [](const Balls& rows, Index index) {
    return rows.mid + std::min(index, rows.rows - 1) * rows.columns;
  };
  for (Index j = 0; j < many.rows; j += breadth) {
    for (Index i = 0; i < few.rows; i += height) {
      Lanes<double> totals[2 * cells];
#pragma GCC unroll 18
      for (Lanes<double>& total : totals) total = Lanes<double>{};
      const double* rows[height + breadth];
      for (Index r = 0; r < height + breadth; ++r) rows[r] = r < height ? row(few, i + r) : row(many, j + r - height);
      for (Index k = 0, end = few.columns; k < end; k += width<double>) {
#pragma GCC unroll 9
        for (Index cell = 0; cell < cells; ++cell) {
          const Lanes<double> left = load_lanes<double>(rows[cell % height] + k);
          const Lanes<double> right = load_lanes<double>(rows[height + cell / height] + k);
          totals[cell] += left * right;
          totals[cells + cell] += magnitude(left) * magnitude(right);
        }
      }
      sum_each(totals);
      const auto total = [&](Index cell) { return totals[cell / width<double>][cell % width<double>]; };
#pragma GCC unroll 9
      for (Index cell = 0; cell < cells; ++cell) {
        const Index place =
            std::min(i + cell % height, few.rows - 1) * many.rows + std::min(j + cell / height, many.rows - 1);
        sums.mid[place] = total(cell);
        sizes.mid[place] = total(cells + cell);
      }
    }
  }
}

}  // namespace

// A bound needs few digits, so this runs in f32, twice as fast. All terms are positive, so its roundings (two
// conversions and n operations, u each) are undone by one factor, and whatever was flushed by one addend.
BoundProduct::BoundProduct(Magnitudes left, Magnitudes right, Transpose which, Write write) {
  const auto terms = static_cast<double>(which == Transpose::left ? left.balls.rows : left.balls.columns);
  factor_ = std::exp((terms + 3) * u);
  addend_ = terms * flushed;
  const Dense<float> left_tile = in_f32(left);
  const Dense<float> right_tile = in_f32(right);
  [[maybe_unused]] const FlushingSubnormals flushing;
  sums_ = product(left_tile, right_tile, which, write);
}

Balls BoundProduct::balls() const {
  Balls result = Balls::allocate(sums_.rows, sums_.columns, 1);
  const auto bound = cells();
  for (Index i = 0; i < result.size(); ++i) result.mid[i] = bound(i);
  return result;
}

std::pair<Balls, Balls> dots_with_magnitudes(const Balls& left, const Balls& right) {
  const auto is_plain = [](const Balls& balls) { return balls.radius == nullptr && balls.subnormal_floor == 0; };
  if (left.rows > 24 || left.columns % width<double> != 0 || !is_plain(left) || !is_plain(right)) {
    return {as_balls(product(dense(left), dense(right), Transpose::right)),
            BoundProduct({left}, {right}, Transpose::right).balls()};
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

Balls as_balls(const Dense<double>& matrix) {
  return {.rows = matrix.rows, .columns = matrix.columns, .mid = matrix.data, .storage = matrix.storage};
}

// Row i is e_i less the earlier rows, each times its cell of A. A run of columns stays in registers over all of them.
// Eigen's triangular solve takes three times as long on a chunk, since it cannot know that the result is triangular.
Dense<double> invert_unit_lower(const Dense<double>& strictly_lower) {
  constexpr Index vectors = 4;
  constexpr Index run = vectors * width<double>;
  const Index size = strictly_lower.rows;
  const Dense<double> inverse = Dense<double>::zeros(size, round_up(size, run));
  for (Index row = 0; row < size; ++row) {
    const double* const factors = strictly_lower[row];
    for (Index first = 0; first < row; first += run) {
      Lanes<double> sums[vectors] = {};
      for (Index earlier = first; earlier < row; ++earlier) {
#pragma GCC unroll 4
        for (Index i = 0; i < vectors; ++i)
          sums[i] -= factors[earlier] * load_lanes<double>(inverse[earlier] + first + i * width<double>);
      }
#pragma GCC unroll 4
      for (Index i = 0; i < vectors; ++i) store_lanes(inverse[row] + first + i * width<double>, sums[i]);
    }
    // A factor that is not finite has spoilt the zeros too.
    std::fill(inverse[row] + row, inverse[row] + round_up(row, run), 0.0);
    inverse[row][row] = 1;
  }
  return inverse.columns == size ? inverse : copy_as<double>(inverse.part(all, {0, size}));
}

void exp_in_place(std::span<double> values) { array(values) = array(values).exp(); }
void log_in_place(std::span<double> values) { array(values) = array(values).log(); }

}  // namespace radiance::numerics
