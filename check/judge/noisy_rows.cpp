// The comparator's tests of rows that have a noise envelope, and no bound for each element.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "comparator.hpp"

namespace radiance {
namespace {

// Unrelated rows that land in one group only make the test more cautious.
constexpr std::size_t gain_groups = 1024;

// A row weighs the inverse of its relative variance, and less if the tile has fewer independent terms than rows.
void add_gain(Comparison& output, const NoisyTile& tile, Index row, const RowError& found) {
  if (tile.row_keys.empty() || found.size == 0 || !std::isfinite(found.error)) return;
  output.gains.resize(gain_groups);
  output.gain_bias = tile.bias;
  GainGroup& group = output.gains[Random(std::bit_cast<std::uint64_t>(tile.row_keys[row])).bits() % gain_groups];
  const double weight =
      std::min(1.0, tile.noise.terms / static_cast<double>(tile.values.rows)) * found.size / tile.row_variance[row];
  group.weighted_sum += weight * found.along / found.size;
  group.weight += weight;
  ++group.rows;
}

void count_coarse(Comparison& output, const Balls& observed) {
  for (const double value : std::span(observed.mid, observed.size())) {
    if (value == 0) continue;
    ++output.fine_values;
    if ((std::bit_cast<std::uint32_t>(static_cast<float>(value)) & 0xFFFF) == 0) ++output.coarse_values;
  }
}

}  // namespace

double Comparator::expect_noisy(const Region& region, const NoisyTile& tile) {
  const Tile memory = open(region, tile.values.rows, tile.values.columns);
  // Truncation takes as much from the reference as from a kernel, on average, so what is left has no bias.
  const Balls values = rounding_ == Rounding::toward_zero ? narrow(tile.values, rounding(region)) : tile.values;
  const auto kept = [&](const Balls& balls) {
    return tile.lost_columns.empty() ? balls : with_columns(balls, tile.lost_columns, 0);
  };
  const Balls observed = kept(load(memory));
  Comparison& output = outputs_[region.operand];
  output.basis = Basis::statistical;
  output.computed += values.size();
  output.is_rough |= tile.is_rough;
  const double largest = largest_finite(memory.format);
  const auto columns = static_cast<double>(values.columns - std::ssize(tile.lost_columns));
  const double nothing = negligible(memory.format) * std::sqrt(columns);
  const std::vector<RowError> errors = row_errors(observed, kept(values));
  Screen found{.unbounded = static_cast<double>(values.rows * std::ssize(tile.lost_columns))};
  double unsure = 0;  // Elements of rows that would pass as zeros, each on its own.
  for (Index row = 0; row < values.rows; ++row) {
    const auto [error, size, along] = errors[row];
    const Noise noise{tile.row_variance[row]};
    const double reach = noise.limit() * std::sqrt(noise.variance);
    // In f32 the squares behind such a variance may have underflowed or overflowed.
    output.left_f32_range |= tile.is_rough && !(noise.variance > 0x1p-90 && std::isfinite(size + noise.variance));
    // Nothing is known of a row that had non-finite inputs, or that may overflow its format.
    if (!std::isfinite(size + noise.variance) ||
        (!std::isfinite(error) && (tile.may_be_nan || std::sqrt(size) + reach > largest))) {
      found.unbounded += columns;
      continue;
    }
    const double bound = std::sqrt(size) + reach;
    if (std::sqrt(size) > reach) {
      found.telling += columns;
    } else if (bound >= nothing) {
      unsure += columns;
      found.blind_squares += bound * bound;
    }
    add_gain(output, tile, row, errors[row]);
    Region one_row = region;
    one_row.origin = region.position(row, 0);
    one_row.rows = 1;
    const Balls expected = values.slice({row, 1});
    judge_noise(one_row, "row", noise, error, &expected);
    found.error_squares += std::isfinite(error) ? error : 0;
    found.reference_squares += size;
    if (tile.fills_f32 && memory.format == Format::f32) count_coarse(output, observed.slice({row, 1}));
  }
  judge_noise(region, "tile", tile.noise, found.error_squares, &values);
  const bool zeros_fail = found.reference_squares > tile.noise.limit() * tile.noise.limit() * tile.noise.variance;
  found.blind = found.unbounded;
  (zeros_fail ? found.telling : found.blind) += unsure;
  if (zeros_fail) found.blind_squares = 0;
  output.screen += found;
  return found.error_squares;
}

void Comparator::expect_noisy_total(const Region& region, Noise noise, double squared_error) {
  judge_noise(region, "group", noise, squared_error, nullptr);
}

void Comparator::judge_noise(const Region& region, const char* what, Noise noise, double squared_error,
                             const Balls* values) {
  if (noise.variance == 0 || !std::isfinite(noise.variance)) return;
  const double ratio = std::isnan(squared_error) ? HUGE_VAL : std::sqrt(squared_error / noise.variance);
  const double used = ratio / noise.limit();
  Comparison& output = outputs_[region.operand];
  output.noise_used = std::max(output.noise_used, used);
  if (used <= 1) return;
  ++*wrong_;
  // Only the finest level that fails is reported.
  if (what != std::string_view("row") && output.faults.contains("noise-row")) return;

  // The whole region is marked, and its largest error stands for it.
  const Tile tile = cut(*call_.output({region.operand}), region);
  const Balls observed = load(tile);
  Index worst = 0;
  const auto error = [&](Index i) {
    if (!std::isfinite(values->mid[i])) return 0.0;
    return std::isnan(observed.mid[i]) ? HUGE_VAL : std::abs(observed.mid[i] - values->mid[i]);
  };
  for (Index i = 1; values != nullptr && i < observed.size(); ++i) worst = error(i) > error(worst) ? i : worst;
  Faults& faults = faults_of(std::string("noise-") + what, region);
  std::vector<Index> every(observed.size());
  std::iota(every.begin(), every.end(), 0);
  Grid(call_.output({region.operand})->shape).count(region, tile.columns, every, faults);
  if (!is_worst(faults, region, worst / tile.columns, worst % tile.columns, Basis::statistical, used)) return;
  const double reach = noise.limit() * std::sqrt(noise.variance);
  if (values != nullptr)
    describe(faults.worst, values->mid[worst], values->mid[worst] - reach, values->mid[worst] + reach);
  faults.detail =
      fmt::format("{:.3g} times a right kernel's rounding noise, where the limit is {:.3g}", ratio, noise.limit());
}

}  // namespace radiance
