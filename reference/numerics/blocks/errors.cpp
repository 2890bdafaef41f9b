// The errors that a right kernel might make, and those that a kernel did make.
#include "../any_rounder.hpp"
#include "radiance/reference/screen.hpp"
#include "rules.hpp"

namespace radiance {

using namespace numerics;

namespace {

// Just enough to hold the output.
double admitting(double value, double mid) { return smaller(std::abs(value - mid) * (1 + 0x1p-40), infinity); }

// Codes are too coarse to show noise or a gain.
Errors errors_of_codes(const double* observed, const Block& expected, Narrow to, double deviations, bool admits,
                       double* plausible) {
  const Index count = expected.box.size();
  const Run x = run_of(expected, 0, count);
  for (Index i = 0; i < count; ++i) plausible[i] = x[i].reach(deviations);
  const Balls values{1, count, const_cast<double*>(observed)};
  if (screen(values, {1, count, expected.mid, plausible}, to, false).outside == 0) return {};
  const std::vector<Index> outside = find_outside(values, expected.mid, plausible, to, false);
  for (const Index i : outside) plausible[i] = admits ? admitting(observed[i], x.mid[i]) : plausible[i];
  return {.outside = static_cast<double>(outside.size())};
}

}  // namespace

Block drawn_from(const Block& block, std::uint64_t seed) {
  if (block.radius == nullptr) return block;
  const Block source = dense(block);
  const Block result = Block::allocate(block.box, true);
  for (Index i = 0, count = block.box.size(); i < count; ++i) {
    // The low bits depend on the order in which the reference summed.
    std::uint64_t bits = ((std::bit_cast<std::uint64_t>(source.mid[i]) >> 32) ^ seed) * 0x9E3779B97F4A7C15;
    bits = (bits ^ (bits >> 29)) * 0xBF58476D1CE4E5B9;
    const double uniform = std::bit_cast<double>((bits >> 12) | 0x4000000000000000) - 3;
    const double reach = smaller(std::sqrt(3 * source.variance[i]), source.radius[i]);
    result.mid[i] = source.mid[i] + (reach < infinity ? uniform * reach : 0);
  }
  return result;
}

Block rounded_at_scale(const Block& block, const Node& node, double scale, Rounding rounding) {
  const Block source = dense(block);
  const Block result = Block::allocate(block.box, true);
  // A share that may be lost stands for truncation to that many bits.
  const Rounder round = node.number == 0 ? Rounder({node.format, rounding})
                                         : Rounder(-std::ilogb(node.number), flushed, f32_max, Rounding::toward_zero);
  for (Index i = 0, count = block.box.size(); i < count; ++i) {
    const double rounded = round(source.mid[i] * scale) / scale;
    result.mid[i] = std::abs(rounded) < infinity ? rounded : source.mid[i];
  }
  return result;
}

Errors& Errors::operator+=(const Errors& other) {
  return *this = {count + other.count, outside + other.outside, squares + other.squares, along + other.along,
                  size + other.size};
}

// An output is the rounding of a value within half a ULP of it, so that much of its error is no evidence. For the gain,
// each element weighs the inverse of its whole variance, and a truncated output is taken at the middle of its step.
std::vector<Errors> errors_of(const double* observed, const Block& expected, Index length, Narrow to, double deviations,
                              bool admits, double* plausible) {
  if (!overflows_to_infinity(to)) return {errors_of_codes(observed, expected, to, deviations, admits, plausible)};
  const Rounder round(to);
  const double shift = to.rounding == Rounding::toward_zero ? 0.5 : 0;
  std::vector<Errors> rows;
  for (Index offset = 0; offset < expected.box.size(); offset += length) {
    const Run x = run_of(expected, offset, length);
    const double* const values = observed + offset;
    double* const reaches = plausible + offset;
    double count = 0;
    double outside = 0;
    double squares = 0;
    double along = 0;
    double size = 0;
#pragma omp simd reduction(+ : count, outside, squares, along, size)
    for (Index i = 0; i < length; ++i) {
      const double mid = x.mid[i];
      const double reach = x[i].reach(deviations);
      const bool is_bounded = std::abs(mid) + reach < infinity;
      const bool is_outside = is_bounded & !((round(mid - reach) <= values[i]) & (values[i] <= round(mid + reach)));
      const double step = round.ulp(values[i]);
      const double error = values[i] + std::copysign(shift * step, values[i]) - mid;
      const bool counts = (x.variance[i] > 0) & (std::abs(error) + x.variance[i] < infinity);
      const double inverse = 1 / (x.variance[i] * (x.variance[i] + square(round.ulp(mid)) / 12));
      const double weight = x.variance[i] * inverse;
      reaches[i] = admits & is_outside ? admitting(values[i], mid) : reach;
      outside += is_outside ? 1.0 : 0.0;
      count += counts ? 1.0 : 0.0;
      squares += counts ? square(larger(std::abs(error) - step / 2, 0)) *
                              (x.variance[i] + square(round.ulp(mid)) / 12) * inverse
                        : 0.0;
      along += counts ? weight * error * mid : 0.0;
      size += counts ? weight * mid * mid : 0.0;
    }
    rows.push_back({count, outside, squares, along, size});
  }
  return rows;
}

}  // namespace radiance
