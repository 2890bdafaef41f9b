// A first pass over scale * (gates * queries * transpose(state) + scores * values), in f32.
//
// For a sum of n terms whose magnitudes sum to S, the true ball has a radius of at least 3 n u S, plus the scores'
// radii times the values' magnitudes, and later operations only widen it. The second sum has the first as one more
// term, which here pays for rounding the scores to f32. So this pass is off by at most 1.01 n u S, and by no more than
// the ball's floor where it underflows. A radius of the scores' part plus 1.5 n u S', for any S' <= S, then keeps its
// ball inside the true one. A quarter of the keys give such an S' for the first sum.
//
// To count the outputs for which zero would fail, the true radius is bounded from above too. The first sum's S is at
// most the keys times the largest query and state values, and the second sum costs at most four times the radius that
// it gets here, plus what its subnormal factors add. Twice all that covers the higher orders and this pass's own error.
#include "load.hpp"
#include "loops.hpp"
#include "radiance/reference/screen.hpp"

namespace radiance {
namespace {

using namespace numerics;

// With every factor below this and at most 2^12 terms, nothing nears overflow, so the true ball is finite.
constexpr float moderate = 0x1p24F;
// Takes back what f32 may have added to a sum of magnitudes, and covers the rounding of scores below its normal range.
constexpr double shrink = 1 - 0x1p-10;

// The largest magnitude, or NaN.
float peak(const Dense<float>& matrix) {
  // Magnitudes are ordered as their bits are, with NaNs last.
  std::int32_t largest = 0;
  for (Index i = 0; i < matrix.rows * matrix.columns; ++i)
    largest = std::max(largest, std::bit_cast<std::int32_t>(matrix.data[i]) & 0x7FFFFFFF);
  return std::bit_cast<float>(largest);
}

bool is_moderate(const Balls& balls) {
  const Row cells = cells_of(balls);
  Index large = 0;
  for (Index i = 0; i < balls.size(); ++i) large += cells[i].bound() < moderate ? 0 : 1;
  return large == 0;
}

Dense<float> loaded(const Tile& tile) {
  Dense<float> values = Dense<float>::allocate(tile.rows, tile.columns);
  load_f32(tile, values);
  return values;
}

Dense<float> magnitudes(const Dense<float>& matrix) {
  Dense<float> result = Dense<float>::allocate(matrix.rows, matrix.columns);
  for (Index row = 0; row < matrix.rows; ++row)
    std::transform(matrix[row], matrix[row] + matrix.columns, result[row], [](float value) { return std::abs(value); });
  return result;
}

}  // namespace

std::optional<Screen> screen_rough_read_out(const ReadOut& terms, const Tile& observed, Narrow to) {
  if (!is_16_bit(terms.queries.format) || !is_16_bit(terms.state.format) || !is_16_bit(terms.values.format) ||
      terms.queries.columns > 1 << 12)
    return std::nullopt;
  const Dense<float> queries = loaded(terms.queries);
  const Dense<float> state = loaded(terms.state);
  const double query_peak = peak(queries) + smallest_normal(terms.queries.format);
  const double state_peak = peak(state) + smallest_normal(terms.state.format);
  if (!(query_peak < moderate && state_peak < moderate) || !is_moderate(terms.scores) || !is_moderate(terms.gates) ||
      !is_moderate(terms.scale))
    return std::nullopt;

  const Index tokens = terms.scores.rows;
  const Dense<float> scores = copy_as<float>(dense(terms.scores));
  const Dense<float> play = Dense<float>::allocate(tokens, tokens);
  const Row score = cells_of(terms.scores);
  const double per_score = 1.5 * u * static_cast<double>(tokens);
  for (Index i = 0; i < tokens * tokens; ++i) {
    const double reach = score.radius[i] + per_score * std::abs(score.mid[i]);
    play.data[i] = static_cast<float>(reach < flushed ? 0 : reach);
  }

  [[maybe_unused]] const FlushingSubnormals flushing;
  const Dense<float> columns = Dense<float>::allocate(state.columns, state.rows);
  transpose(state, columns);
  const Span some_keys{0, ceil_div(queries.columns, 4)};
  const Dense<float> recalled = product(queries, columns);
  const Dense<float> recalled_sizes =
      product(magnitudes(queries.part(all, some_keys)), magnitudes(columns.part(some_keys)));
  const Dense<float> values = loaded(terms.values);
  const double value_peak = peak(values);
  if (!(value_peak < moderate)) return std::nullopt;
  const Dense<float> attended = product(scores, values);
  const Dense<float> attended_play = product(play, magnitudes(values));

  // A few rows at a time stay in the first-level cache.
  const Index height = std::max<Index>(1, 1024 / values.columns);
  const double scale = terms.scale.mid[0];
  const auto keys = static_cast<double>(queries.columns);
  const auto n = static_cast<double>(tokens);
  const double floor = std::max(terms.scores.subnormal_floor, smallest_normal(terms.values.format));
  const double raised = 3 * u * (n + 1) * n * floor * (value_peak + peak(scores) + floor) + 0x1p-60;
  const double smallest = ulp(to.format, 0);
  Index telling = 0;
  Screen found;
  for (Index first = 0; first < tokens && found.outside == 0; first += height) {
    const Balls inner = Balls::allocate(std::min(height, tokens - first), values.columns);
    for (Index row = first; row < first + inner.rows; ++row) {
      const double gate = terms.gates.mid[row];
      const double per_key = std::abs(gate) * 1.5 * u * static_cast<double>(queries.columns);
      store(inner, (row - first) * inner.columns, inner.columns, [&](Index i) {
        return Ball{scale * (gate * recalled[row][i] + attended[row][i]),
                    std::abs(scale) * shrink * (per_key * recalled_sizes[row][i] + attended_play[row][i])};
      });
      const Ball gate_ball = cells_of(terms.gates)[row];
      const double per_size = gate_ball.radius + gate_ball.bound() * 3 * u * (keys + n + 4);
      const double of_row = 2 * std::abs(scale) * (per_size * keys * query_peak * state_peak + raised) + smallest;
      const double* const mid = inner.mid + (row - first) * inner.columns;
      for (Index i = 0; i < inner.columns; ++i)
        telling += std::abs(mid[i]) > of_row + 8 * std::abs(scale) * attended_play[row][i] ? 1 : 0;
    }
    found += screen(load(part(observed, {first, inner.rows}, {0, inner.columns})), inner, to, true);
  }
  found.telling = static_cast<double>(telling);
  found.blind = static_cast<double>(tokens * values.columns - telling);
  found.blind_squares = infinity;
  return found.outside == 0 ? std::optional(found) : std::nullopt;
}

}  // namespace radiance
