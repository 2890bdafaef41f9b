// The legal ways to round, to sum products and to evaluate functions. None shares code with the reference.
#pragma once

#include "matrix.hpp"

namespace radiance::selftest {

/// `format` is bf16, f16 or f32.
float narrowed(float value, Format format, Rounding rounding = Rounding::nearest_even);

/// The terms of one dot product.
struct Terms {
  const float* left;
  const float* right;
  Index count;
  Format format = Format::f32;  ///< That the factors came from.
  Rounding rounding = Rounding::nearest_even;

  float operator[](Index i) const { return left[i] * right[i]; }
  /// Up to `most` terms from `begin` on.
  Terms part(Index begin, Index most) const {
    return {left + begin, right + begin, std::min(most, count - begin), format, rounding};
  }
};
using Dot = float (*)(const Terms& terms, float start);

float in_order(const Terms& terms, float start);
float in_reverse(const Terms& terms, float start);
/// Sixteen running sums, joined by a butterfly.
float in_lanes(const Terms& terms, float start);
float pairwise(const Terms& terms, float start);
/// With fused multiply-adds.
float fused(const Terms& terms, float start);
/// Every addition rounds toward zero.
float truncating(const Terms& terms, float start);
float in_f64(const Terms& terms, float start);
/// Each product is rounded to the factors' format, as in vLLM's convolution.
float with_rounded_products(const Terms& terms, float start);
/// Eight stretches, whose partial sums pass through `partials`.
float split_in_eight(const Terms& terms, float start, Format partials);

/// NVIDIA's matrix units: `group` products and the accumulator are cut to `bits` fraction bits of the largest.
float on_tensor_cores(const Terms& terms, float start, Index group, int bits);
inline float on_hopper(const Terms& terms, float start) { return on_tensor_cores(terms, start, 16, 25); }
inline float on_ampere(const Terms& terms, float start) { return on_tensor_cores(terms, start, 8, 24); }
/// RDNA4's WMMA: four products a step, rounded down in pairs and again across them.
float on_rdna4(const Terms& terms, float start);

using Function = float (*)(float);

namespace accurate {
float exp(float x);
float rsqrt(float x);
float sigmoid(float x);
float silu(float x);
float softplus(float x);
}  // namespace accurate

struct Math {
  Function exp = accurate::exp;
  Function rsqrt = accurate::rsqrt;
  Function sigmoid = accurate::sigmoid;
  Function silu = accurate::silu;
  Function softplus = accurate::softplus;
};
/// Intrinsics that flush subnormals and err about as far as CUDA documents that they may.
Math fast_math();

/// The inverse of I + A, for a strictly lower triangular A.
using Solver = Matrix (*)(const Matrix& mixing);
Matrix by_substitution(const Matrix& mixing);
/// Diagonal blocks of 16, then one row of blocks after another.
Matrix by_blocks(const Matrix& mixing);
/// Two inverses of half the size are merged, down to blocks of 16.
Matrix by_halves(const Matrix& mixing);

/// start + left * transpose(right).
Matrix product(const Matrix& left, const Matrix& right, Dot dot = in_lanes, Format format = Format::f32,
               const Matrix* start = nullptr);
inline Matrix times(const Matrix& left, const Matrix& right) { return product(left, right.transposed()); }

}  // namespace radiance::selftest
