// A first pass over a long dot product, in f32 and without the sums of magnitudes S.
//
// A term is rounded five times at most. A step of one or two stretches is summed in lanes of at most 32 terms,
// then as a tree, and the steps are added in fp64, so every prefix sum here is within 42 u S of the true one.
// LongDot::total gives
//
//     typical >= u (0.8 area + 54 S)    and    plausible >= u (n R + 128 S),    both within the proven radius,
//
// and 0.8 area <= n R. Leaving out prefix sums only lowers the area and R. Their errors make these at most 84 n u S too
// large, which is under 3 S for n <= 2^19. So the ball of radius 0.8 u area around our sum lies inside the typical one,
// and that of u n R inside the plausible one, whatever S is. Underflow is within their floor, and inherited radii only
// widen them.
#include <numeric>

#include "lanes.hpp"
#include "loops.hpp"
#include "matrix.hpp"
#include "scaled_load.hpp"

namespace radiance {
namespace {

using namespace numerics;

constexpr Index stretch = LongDot::stretch;
constexpr Index lanes = width<float>;
constexpr double own_error = 42 * u;
// A block reads a few kilobytes of each row in one go, and a group's step stays in the first-level cache.
constexpr Index steps_per_block = 4;
constexpr Index group_rows = 8;

Span cut_at(Index first, Index size, Index total) { return {first, std::min(size, total - first)}; }

// One factor, decoded a piece at a time.
class Factor : public ScaledLoader {
 public:
  explicit Factor(const ScaledTile& tile)
      : ScaledLoader(tile),
        rows(tile.codes.rows),
        smallest_(tile.scales.rows == 0 ? smallest_normal(tile.codes.format) : flushed),
        squares_(Dense<float>::zeros(rows, lanes)) {}

  const Index rows;

  Dense<float> take(Span down, Span across) {
    constexpr Index parts = 4;
    Dense<float> values = Dense<float>::allocate(down.count, round_up(across.count, parts * lanes));
    load(down, across, values);
    for (Index row = 0; row < down.count; ++row) {
      Lanes<float> sums[parts] = {load_lanes<float>(squares_[down.begin + row])};
      for (const float *from = values[row], *const end = from + values.columns; from != end;) {
#pragma GCC unroll 4
        for (Index i = 0; i < parts; ++i, from += lanes) sums[i] += load_lanes<float>(from) * load_lanes<float>(from);
      }
      store_lanes(squares_[down.begin + row], (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return values;
  }

  bool has_grain() const {
    const Dense<float> first = Dense<float>::allocate(rows, stretch);
    load({0, rows}, {0, stretch}, first);
    return common_grain(as_balls(copy_as<double>(first))) != 0;
  }
  // The 2-norm that all values together have if each is the smallest normal one.
  double floor() const { return std::sqrt(static_cast<double>(columns())) * smallest_; }
  // Upper bounds on the rows' 2-norms, once all is taken. The sums of squares lost far less than 1%, and what
  // underflowed.
  std::vector<double> norms() const {
    std::vector<double> result(rows, static_cast<double>(columns()) * flushed);
    for (Index row = 0; row < rows; ++row)
      result[row] = 1.01 * std::sqrt(std::accumulate(squares_[row], squares_[row] + lanes, result[row]));
    return result;
  }

 private:
  double smallest_;
  Dense<float> squares_;
};

// As in LongDot.
struct Prefixes {
  Prefixes(Index rows, Index columns)
      : sum(Balls::filled(rows, columns, 0)),
        area(Balls::filled(rows, columns, 0)),
        lowest(Balls::filled(rows, columns, 0)),
        highest(Balls::filled(rows, columns, 0)) {}

  // The sum before a step stands for half of its first stretch in the area, and the one after it for half of its last.
  void add(const float* sums, Index terms) const {
    const auto first_half = static_cast<double>(std::min(terms, stretch)) / 2;
    const auto last_half = static_cast<double>((terms - 1) % stretch + 1) / 2;
#pragma GCC ivdep
    for (Index i = 0; i < sum.size(); ++i) {
      const double next = sum.mid[i] + sums[i];
      area.mid[i] += first_half * std::abs(sum.mid[i]) + last_half * std::abs(next);
      lowest.mid[i] = smaller(lowest.mid[i], next);
      highest.mid[i] = larger(highest.mid[i], next);
      sum.mid[i] = next;
    }
  }

  Balls sum, area, lowest, highest;
};

Prefixes sum_steps(Factor& left, Factor& right) {
  const Index length = left.columns();
  // A short sum has few prefix sums to spare.
  const Index step = length < 8 * stretch ? stretch : 2 * stretch;
  const Index run = std::min(step, 32 * lanes);
  const Index block_length = steps_per_block * step;
  const Dense<float> sums = Dense<float>::allocate(steps_per_block, left.rows * right.rows);
  Prefixes prefixes(left.rows, right.rows);
  for (Index first = 0; first < length; first += block_length) {
    const Span block = cut_at(first, block_length, length);
    const Span next_block = block.end() < length ? cut_at(block.end(), block_length, length) : Span{0, 0};
    std::vector<Dense<float>> tokens;
    for (Index k = first; k < block.end(); k += run)
      tokens.push_back(left.take({0, left.rows}, cut_at(k, run, length)));
    for (Index row = 0; row < right.rows; row += group_rows) {
      const Span group = cut_at(row, group_rows, right.rows);
      const Index later = row + 2 * group_rows;
      const Index wrapped = later % round_up(right.rows, group_rows);
      load_soon(right.codes(cut_at(wrapped, group_rows, right.rows), wrapped == later ? block : next_block));
      const Index first_token = row * left.rows / right.rows;
      load_soon(left.codes({first_token, group.end() * left.rows / right.rows - first_token}, next_block));
      for (Index k = 0; k < block.count; k += run) {
        multiply_rows({sums[k / step] + row, left.rows, group.count, right.rows}, tokens[k / run],
                      right.take(group, cut_at(first + k, run, length)), k % step == 0 ? Write::replace : Write::add);
      }
    }
    for (Index k = 0; k < block.count; k += step) prefixes.add(sums[k / step], std::min(step, block.count - k));
  }
  return prefixes;
}

}  // namespace

std::optional<Screen> screen_rough_dots(const Tile& left, const Tile& right, const Balls& bias, const Balls& observed,
                                        Narrow to) {
  return screen_rough_dots(ScaledTile{left}, ScaledTile{right}, bias, observed, to);
}

std::optional<Screen> screen_rough_dots(const ScaledTile& left_tile, const ScaledTile& right_tile, const Balls& bias,
                                        const Balls& observed, Narrow to) {
  Factor left(left_tile);
  Factor right(right_tile);
  // With a grain the true radii may be zero.
  if (!left.is_fit() || !right.is_fit() || to.rounding == Rounding::toward_zero || left.columns() < stretch ||
      left.columns() > 1 << 19 || left.has_grain())
    return std::nullopt;

  const Prefixes prefixes = sum_steps(left, right);
  const std::vector<double> left_norms = left.norms();
  const std::vector<double> right_norms = right.norms();
  const double floor = std::max(left.floor(), right.floor());
  const auto n = static_cast<double>(left.columns());
  const double smallest = ulp(to.format, 0);
  const double per_size = u * (n + 140 + 2 * std::sqrt(n));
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
      // Cauchy and Schwarz bound S, and so the plausible radius from above: R <= S, and subnormals count as normal.
      const double size = left_norms[row] * right_norms[column];
      const double raised = floor * (left_norms[row] + right_norms[column] + 2 * floor);
      const double largest_size = size + raised + offsets[column].bound();
      const double widest = per_size * largest_size + 2 * raised + offsets.radius[column] + 3 * n * flushed;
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
  found.blind = static_cast<double>(inner.size()) - telling;
  found.blind_squares = infinity;
  found.untruncated = rounded_up;
  return found;
}

}  // namespace radiance
