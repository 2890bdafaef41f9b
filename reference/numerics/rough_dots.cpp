// A first pass over a long dot product, in f32 and without the sums of magnitudes S.
//
// Products of 16-bit values are exact in f32. Each stretch is summed in lanes of at most 32 terms, then as a tree, and
// the stretches are added in fp64, so every prefix sum here is within 36 u S of the true one. LongDot::total gives
//
//     typical >= u (0.8 area + 54 S)    and    plausible >= u (n R + 128 S),    both within the proven radius,
//
// and 0.8 area <= n R. The area and n R as found here are at most 72 n u S too large, which is under 3 S for
// n <= 2^19. So the ball of radius 0.8 u area around our sum lies inside the typical one, and that of u n R inside the
// plausible one, whatever S is. Underflow is within their floor, and inherited radii only widen them.
#include "radiance/reference/screen.hpp"

#include "load.hpp"
#include "lookahead.hpp"
#include "loops.hpp"

namespace radiance {
namespace {

using namespace numerics;

constexpr Index stretch = LongDot::stretch;
constexpr Index longest_run = std::min(stretch, 32 * width<float>);
constexpr double own_error = 36 * u;
// A block reads a few kilobytes of each row in one go, and a group's stretch stays in the first-level cache.
constexpr Index stretches_per_block = 4;
constexpr Index group_rows = 16;

Tile part(const Tile& tile, Span rows, Span columns) {
  return {tile.format,       tile.address(rows.begin, columns.begin), rows.count, columns.count, tile.row_stride,
          tile.column_stride};
}
Span cut_at(Index first, Index size, Index total) { return {first, std::min(size, total - first)}; }

// One factor, decoded a piece at a time.
class Factor {
 public:
  explicit Factor(const Tile& tile) : tile_(tile), squares_(Dense<float>::zeros(tile.rows, width<float>)) {}

  Dense<float> take(Span rows, Span columns) const {
    const Dense<float> values = Dense<float>::allocate(rows.count, round_up(columns.count, 2 * width<float>));
    load_f32(part(tile_, rows, columns), values);
    for (Index row = 0; row < rows.count; ++row) {
      Lanes<float> sums[2] = {load_lanes<float>(squares_[rows.begin + row])};
      for (Index i = 0; i < values.columns; i += 2 * width<float>) {
        for (const Index half : {0, 1}) {
          const Lanes<float> lanes = load_lanes<float>(values[row] + i + half * width<float>);
          sums[half] += lanes * lanes;
        }
      }
      store_lanes(squares_[rows.begin + row], sums[0] + sums[1]);
    }
    return values;
  }

  // The 2-norm that all values together have if each is the smallest normal one.
  double floor() const { return std::sqrt(static_cast<double>(tile_.columns)) * smallest_normal(tile_.format); }
  // Upper bounds on the rows' 2-norms, once all is taken. The sums of squares lost at most n u / 4, and what
  // underflowed.
  std::vector<double> norms() const {
    std::vector<double> result(tile_.rows, static_cast<double>(tile_.columns) * flushed);
    for (Index row = 0; row < tile_.rows; ++row) {
      for (Index lane = 0; lane < width<float>; ++lane) result[row] += squares_[row][lane];
      result[row] = 1.01 * std::sqrt(result[row]);
    }
    return result;
  }

 private:
  Tile tile_;
  Dense<float> squares_;
};

// As in LongDot.
struct Prefixes {
  Prefixes(Index rows, Index columns)
      : sum(Balls::filled(rows, columns, 0)),
        area(Balls::filled(rows, columns, 0)),
        lowest(Balls::filled(rows, columns, 0)),
        highest(Balls::filled(rows, columns, 0)) {}

  // `sums` has a row of cells for each stretch of a block.
  void add(const Dense<float>& sums, Index block_terms) const {
    double half_terms[stretches_per_block];
    for (Index s = 0; s < stretches_per_block; ++s)
      half_terms[s] = static_cast<double>(std::clamp<Index>(block_terms - s * stretch, 0, stretch)) / 2;
#pragma GCC ivdep
    for (Index i = 0; i < sums.columns; ++i) {
      double running = sum.mid[i];
      double covered = area.mid[i];
      double low = lowest.mid[i];
      double high = highest.mid[i];
#pragma GCC unroll 4
      for (Index s = 0; s < stretches_per_block; ++s) {
        const double next = running + sums[s][i];
        covered += half_terms[s] * (std::abs(running) + std::abs(next));
        low = smaller(low, next);
        high = larger(high, next);
        running = next;
      }
      sum.mid[i] = running;
      area.mid[i] = covered;
      lowest.mid[i] = low;
      highest.mid[i] = high;
    }
  }

  Balls sum, area, lowest, highest;
};

Prefixes sum_stretches(const Tile& left, const Tile& right, const Factor& left_factor, const Factor& right_factor) {
  Lookahead& lookahead = Lookahead::of_this_thread();
  const Index length = left.columns;
  constexpr Index block_length = stretches_per_block * stretch;
  Prefixes prefixes(left.rows, right.rows);
  for (Index first = 0; first < length; first += block_length) {
    const Span block = cut_at(first, block_length, length);
    const Dense<float> sums = Dense<float>::zeros(stretches_per_block, left.rows * right.rows);
    std::vector<Dense<float>> tokens;
    for (Index k = first; k < block.end(); k += longest_run)
      tokens.push_back(left_factor.take({0, left.rows}, cut_at(k, longest_run, length)));
    for (Index row = 0; row < right.rows; row += group_rows) {
      const Span group = cut_at(row, group_rows, right.rows);
      if (group.end() < right.rows) {
        lookahead.add(part(right, cut_at(group.end(), group_rows, right.rows), block));
      } else if (block.end() < length) {
        lookahead.add(part(right, cut_at(0, group_rows, right.rows), cut_at(block.end(), block_length, length)));
      }
      if (const Index first_token = row * left.rows / right.rows; block.end() < length) {
        lookahead.add(part(left, {first_token, group.end() * left.rows / right.rows - first_token},
                           cut_at(block.end(), block_length, length)));
      }
      for (Index k = 0; k < block.count; k += longest_run) {
        multiply_rows({sums[k / stretch] + row, left.rows, group.count, right.rows}, tokens[k / longest_run],
                      right_factor.take(group, cut_at(first + k, longest_run, length)),
                      k % stretch == 0 ? Write::replace : Write::add);
      }
    }
    prefixes.add(sums, block.count);
  }
  return prefixes;
}

}  // namespace

std::optional<Screen> screen_rough_dots(const Tile& left, const Tile& right, const Balls& bias, const Balls& observed,
                                        Narrow to) {
  if (!is_16_bit(left.format) || !is_16_bit(right.format) || to.rounding == Rounding::toward_zero ||
      left.columns < stretch || left.columns > 1 << 19)
    return std::nullopt;
  // With a grain the true radii may be zero.
  if (load(part(left, {0, left.rows}, {0, stretch})).grain != 0) return std::nullopt;

  const Factor left_factor(left);
  const Factor right_factor(right);
  const Prefixes prefixes = sum_stretches(left, right, left_factor, right_factor);
  const std::vector<double> left_norms = left_factor.norms();
  const std::vector<double> right_norms = right_factor.norms();
  const double floor = std::max(left_factor.floor(), right_factor.floor());
  const auto n = static_cast<double>(left.columns);
  const double smallest = ulp(to.format, 0);
  const Row offsets = bias.rows > 0 ? row_of(bias, 0) : Row{zeros(right.rows), zeros(right.rows)};
  const Balls inner = Balls::allocate(left.rows, right.rows, 4);
  double unbounded = 0;
  double telling = 0;
  double rounded_up = 0;
  for (Index row = 0; row < left.rows; ++row) {
#pragma omp simd reduction(+ : unbounded, telling, rounded_up)
    for (Index column = 0; column < right.rows; ++column) {
      const Index i = row * right.rows + column;
      const double mid = prefixes.sum.mid[i] + offsets.mid[column];
      inner.mid[i] = mid;
      inner.plausible[i] = u * n * (prefixes.highest.mid[i] - prefixes.lowest.mid[i]) + flushed;
      inner.typical[i] = 0.8 * u * prefixes.area.mid[i] + flushed;
      // Cauchy and Schwarz bound S, and so the true radius from above: R <= S, and subnormals count as normal.
      const double size = left_norms[row] * right_norms[column];
      const double raised = floor * (left_norms[row] + right_norms[column] + 2 * floor);
      const double largest_size = size + raised + offsets[column].bound();
      const double widest = 3 * u * n * largest_size + 2 * raised + offsets.radius[column] + 3 * n * flushed;
      unbounded += largest_size < f32_max / 2 ? 0.0 : 1.0;
      telling += std::abs(mid) - widest >= smallest ? 1.0 : 0.0;
      rounded_up += std::abs(observed.mid[i]) > std::abs(mid) + own_error * size + n * flushed ? 1.0 : 0.0;
    }
  }
  Balls narrowest = inner;
  narrowest.plausible = inner.typical;
  if (unbounded > 0 || telling == 0 || screen(observed, narrowest, to, true).outside > 0) return std::nullopt;
  Screen found = screen(observed, inner, to, true);
  found.telling = telling;
  found.untruncated = rounded_up;
  return found;
}

}  // namespace radiance
