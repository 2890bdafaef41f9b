#include "arithmetic.hpp"

#include <array>
#include <bit>
#include <cmath>

#include "radiance/device/elements.hpp"

namespace radiance::selftest {
namespace {

float smallest_normal_of(Format format) { return format == Format::f16 ? 0x1p-14F : 0x1p-126F; }

// The power of two that the exponent field stands for.
float binade(float value, Format format = Format::f32) {
  return std::max(std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & 0x7F800000), smallest_normal_of(format));
}

float toward_zero(double value) {
  const auto nearest = static_cast<float>(value);
  const bool overshoots = std::isfinite(nearest) && std::abs(nearest) > std::abs(value);
  return overshoots ? std::bit_cast<float>(std::bit_cast<std::uint32_t>(nearest) - 1) : nearest;
}

double exact_product(const Terms& terms, Index i) { return static_cast<double>(terms.left[i]) * terms.right[i]; }

// Matrix units align by the sum of the exponent fields, not by the product's true size.
double alignment(const Terms& terms) {
  double largest = 0x1p-300;
  for (Index i = 0; i < terms.count; ++i) {
    if (terms.left[i] == 0 || terms.right[i] == 0) continue;
    largest = std::max(largest,
                       static_cast<double>(binade(terms.left[i], terms.format)) * binade(terms.right[i], terms.format));
  }
  return largest;
}

double rounded_down(double value, double unit) {
  const double units = value / unit;
  const auto cut = static_cast<double>(static_cast<std::int64_t>(units));
  return (cut > units ? cut - 1 : cut) * unit;
}

// Moves a normal result by up to `ulps`, one way or the other as its own bits decide, and flushes a subnormal one.
float approximate(double exact, int ulps) {
  const auto nearest = static_cast<float>(exact);
  if (!std::isnormal(nearest)) return std::isfinite(nearest) ? 0 * nearest : nearest;
  const auto bits = std::bit_cast<std::uint32_t>(nearest);
  return std::bit_cast<float>(bits + bits % 7919 % (2 * ulps + 1) - ulps);
}

float fast_exp(float x) { return approximate(std::exp2(x * 1.442695041F), 1); }
float fast_divide(float x, float y) { return x * approximate(1.0 / y, 1); }

// Near 1 the hardware's logarithm has an absolute error, not a relative one.
float fast_log(float x) { return approximate(std::log2(x), 1) * 0.693147181F + (x < 2 ? 0x1p-23F : 0); }

}  // namespace

float narrowed(float value, Format format, Rounding rounding) {
  if (format == Format::f32) return value;
  if (rounding != Rounding::nearest_even && std::isfinite(value)) {
    const double unit = binade(value, format) * (format == Format::f16 ? 0x1p-10 : 0x1p-7);
    const double units = value / unit;
    value = static_cast<float>((rounding == Rounding::ties_away ? std::round(units) : std::trunc(units)) * unit);
  }
  return format == Format::f16 ? gpu::widen(gpu::narrow<gpu::F16>(value)) : gpu::widen(gpu::narrow<gpu::Bf16>(value));
}

float in_order(const Terms& terms, float start) {
  for (Index i = 0; i < terms.count; ++i) start += terms[i];
  return start;
}

float in_reverse(const Terms& terms, float start) {
  float sum = 0;
  for (Index i = terms.count - 1; i >= 0; --i) sum += terms[i];
  return sum + start;
}

float in_lanes(const Terms& terms, float start) {
  constexpr Index lanes = 16;
  std::array<float, lanes> sums{};
  Index i = 0;
  for (; i + lanes <= terms.count; i += lanes) {
    for (Index lane = 0; lane < lanes; ++lane) sums[lane] += terms[i + lane];
  }
  for (Index lane = 0; lane < 8; ++lane) sums[lane] += sums[lane + 8];
  for (Index lane = 0; lane < 4; ++lane) sums[lane] += sums[lane + 4];
  return in_order(terms.part(i, lanes), (sums[0] + sums[2]) + (sums[1] + sums[3])) + start;
}

float pairwise(const Terms& terms, float start) {
  if (terms.count <= 4) return in_order(terms, start);
  const Index half = terms.count / 2;
  return pairwise(terms.part(0, half), start) + pairwise(terms.part(half, terms.count), 0);
}

float fused(const Terms& terms, float start) {
  for (Index i = 0; i < terms.count; ++i) start = std::fma(terms.left[i], terms.right[i], start);
  return start;
}

float truncating(const Terms& terms, float start) {
  for (Index i = 0; i < terms.count; ++i) start = toward_zero(start + exact_product(terms, i));
  return start;
}

float in_f64(const Terms& terms, float start) {
  double sum = start;
  for (Index i = 0; i < terms.count; ++i) sum += exact_product(terms, i);
  return static_cast<float>(sum);
}

float with_rounded_products(const Terms& terms, float start) {
  for (Index i = 0; i < terms.count; ++i) start += narrowed(terms[i], terms.format, terms.rounding);
  return start;
}

float split_in_eight(const Terms& terms, float start, Format partials) {
  const Index stretch = round_up(ceil_div(terms.count, 8), 16);
  for (Index i = 0; i < terms.count; i += stretch) start += narrowed(in_lanes(terms.part(i, stretch), 0), partials);
  return start;
}

float on_tensor_cores(const Terms& terms, float start, Index group, int bits) {
  if (const float plain = in_lanes(terms, start); !std::isfinite(plain)) return plain;
  const auto resolution = static_cast<double>(std::int64_t{1} << bits);
  for (Index begin = 0; begin < terms.count && std::isfinite(start); begin += group) {
    const Terms step = terms.part(begin, group);
    const double scale = resolution / std::max<double>(alignment(step), start != 0 ? binade(start) : 0);
    auto sum = static_cast<std::int64_t>(start * scale);
    for (Index i = 0; i < step.count; ++i) sum += static_cast<std::int64_t>(exact_product(step, i) * scale);
    start = toward_zero(static_cast<double>(sum) / scale);
  }
  return start;
}

float on_rdna4(const Terms& terms, float start) {
  if (const float plain = in_lanes(terms, start); !std::isfinite(plain)) return plain;
  for (Index begin = 0; begin < terms.count && std::isfinite(start); begin += 4) {
    const Terms step = terms.part(begin, 4);
    const double unit = std::max(alignment(step) * 0x1p-24, start != 0 ? binade(start) * 0x1p-26 : 0);
    double sum = rounded_down(start, unit);
    for (Index first = 0; first < step.count; first += 2) {
      const Terms pair = step.part(first, 2);
      const double pair_unit = alignment(pair) * 0x1p-24;
      double pair_sum = 0;
      for (Index i = 0; i < pair.count; ++i) pair_sum += rounded_down(exact_product(pair, i), pair_unit);
      sum += rounded_down(pair_sum, unit);
    }
    start = static_cast<float>(sum);
  }
  return start;
}

float accurate::exp(float x) { return std::exp(x); }
float accurate::rsqrt(float x) { return 1 / std::sqrt(x); }
float accurate::sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float accurate::silu(float x) { return x / (1 + std::exp(-x)); }
float accurate::softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

Math fast_math() {
  return {.exp = fast_exp,
          .rsqrt = [](float x) { return approximate(1 / std::sqrt(static_cast<double>(x)), 1); },
          .sigmoid = [](float x) { return fast_divide(1, 1 + fast_exp(-x)); },
          .silu = [](float x) { return x * fast_divide(1, 1 + fast_exp(-x)); },
          .softplus = [](float x) { return x > 20 ? x : fast_log(1 + fast_exp(x)); }};
}

Matrix product(const Matrix& left, const Matrix& right, Dot dot, Format format, const Matrix* start) {
  return tabulate(left.rows, right.rows, [&](Index i, Index j) {
    return dot({left.row(i), right.row(j), left.columns, format}, start != nullptr ? (*start)(i, j) : 0);
  });
}

Matrix by_substitution(const Matrix& mixing) {
  Matrix inverse(mixing.rows, mixing.rows);
  for (Index i = 0; i < mixing.rows; ++i) {
    for (Index m = 0; m < i; ++m) {
      for (Index j = 0; j <= m; ++j) inverse(i, j) -= mixing(i, m) * inverse(m, j);
    }
    inverse(i, i) = 1;
  }
  return inverse;
}

Matrix by_blocks(const Matrix& mixing) {
  Matrix inverse(mixing.rows, mixing.rows);
  for (Index top = 0; top < mixing.rows; top += 16) {
    const Span rows{top, std::min<Index>(16, mixing.rows - top)};
    const Span before{0, top};
    const Matrix diagonal = by_substitution(mixing.block(rows, rows));
    inverse.paste(times(diagonal, times(mixing.block(rows, before), inverse.block(before, before))).scaled(-1), top, 0);
    inverse.paste(diagonal, top, top);
  }
  return inverse;
}

Matrix by_halves(const Matrix& mixing) {
  if (mixing.rows <= 16) return by_substitution(mixing);
  const Span upper{0, static_cast<Index>(std::bit_floor<std::uint64_t>(mixing.rows - 1))};
  const Span lower{upper.count};
  const Matrix first = by_halves(mixing.block(upper, upper));
  const Matrix second = by_halves(mixing.block(lower, lower));
  Matrix inverse = first.block({0, mixing.rows}, {0, mixing.rows});
  inverse.paste(times(times(second, mixing.block(lower, upper)), first).scaled(-1), lower.begin, 0);
  inverse.paste(second, lower.begin, lower.begin);
  return inverse;
}

}  // namespace radiance::selftest
