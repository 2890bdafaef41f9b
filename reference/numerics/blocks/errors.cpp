// The errors that a right kernel might make, and those that a kernel did make.
#include "../any_rounder.hpp"
#include "radiance/reference/screen.hpp"
#include "rules.hpp"

namespace radiance {

using namespace numerics;

namespace {

constexpr Index lanes = width<double>;

// Just enough to hold the output.
template <class T>
T admitting(T value, T mid) {
  return smaller(magnitude(value - mid) * (1 + 0x1p-40), T{} + infinity);
}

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
[[gnu::flatten]] std::vector<Errors> errors_of(const double* observed, const Block& expected, Index length, Narrow to,
                                               double deviations, bool admits, double* plausible) {
  if (!overflows_to_infinity(to)) return {errors_of_codes(observed, expected, to, deviations, admits, plausible)};
  const Rounder round(to);
  const double shift = to.rounding == Rounding::toward_zero ? 0.5 : 0;
  std::vector<Errors> rows;
  for (Index offset = 0; offset < expected.box.size(); offset += length) {
    const Run x = run_of(expected, offset, length);
    Doubles sums[5] = {};  // The fields of Errors.
    const auto add = [&](Values ball, Doubles value) {
      const Doubles mid = ball.mid;
      Doubles deviation;
      for (Index lane = 0; lane < lanes; ++lane) deviation[lane] = std::sqrt(ball.variance[lane]);
      const Doubles reach = smaller(deviations * deviation, smaller(ball.radius, Doubles{} + infinity));
      const auto is_outside =
          (magnitude(mid) + reach < infinity) & ~((round(mid - reach) <= value) & (value <= round(mid + reach)));
      const Doubles step = round.ulp(value);
      const Doubles error = value + with_sign(shift * step, value) - mid;
      const auto counts = (ball.variance > 0) & (magnitude(error) + ball.variance < infinity);
      const Doubles whole_variance = ball.variance + square(round.ulp(mid)) * (1.0 / 12);
      const Doubles inverse = 1 / (ball.variance * whole_variance);
      const Doubles weighted = ball.variance * inverse * mid;
      sums[0] = counts ? sums[0] + 1 : sums[0];
      sums[1] = is_outside ? sums[1] + 1 : sums[1];
      sums[2] = counts ? sums[2] + square(larger(magnitude(error) - step / 2, Doubles{})) * whole_variance * inverse
                       : sums[2];
      sums[3] = counts ? sums[3] + weighted * error : sums[3];
      sums[4] = counts ? sums[4] + weighted * mid : sums[4];
      return admits ? (is_outside ? admitting(value, mid) : reach) : reach;
    };
    for (Index i = 0; i < length; i += lanes) {
      if (i + lanes <= length) {
        store_lanes(plausible + offset + i, add(x.at<Doubles>(i), load_lanes<double>(observed + offset + i)));
        continue;
      }
      // Exact zeros fill the last vector, and count for nothing.
      const auto rest = [&](const double* from) {
        Doubles values{};
        std::memcpy(&values, from + i, (length - i) * sizeof(double));
        return values;
      };
      const Doubles reach = add({rest(x.mid), rest(x.radius), rest(x.variance)}, rest(observed + offset));
      std::memcpy(plausible + offset + i, &reach, (length - i) * sizeof(double));
    }
    sum_each(sums);
    const auto sum = [&](Index which) { return sums[which / lanes][which % lanes]; };
    rows.push_back({sum(0), sum(1), sum(2), sum(3), sum(4)});
  }
  return rows;
}

}  // namespace radiance
