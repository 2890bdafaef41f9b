// Arithmetic that is looser than f32 at every step, whatever the formula.
#pragma once

#include "radiance/reference/balls.hpp"

namespace radiance {

/// What each operation on balls or in a graph may lose beyond its f32 error.
struct Leeway {
  /// Truncation to bf16 loses less than 2^-7 of a value. That covers rounding too, and f16 in its normal range.
  static constexpr double of_16_bits = 0x1p-7;
  /// The spacing of subnormal f16 values.
  static constexpr double of_f16 = 0x1p-24;
  /// An f32 tanh errs by up to 4 ULPs of 2^-24, so (tanh(x / 2) + 1) / 2 errs by half that, however small it is.
  static constexpr double of_tanh = 0x1p-23;
  /// A longer sum with a 16-bit accumulator has a bound that hides whole terms, so only its result gets leeway.
  static constexpr Index short_sum = 16;

  // How many steps a kernel may take for one function: exp, + and /; exp, + and log; sqrt and /.
  static constexpr int sigmoid_steps = 3;
  static constexpr int softplus_steps = 3;
  static constexpr int rsqrt_steps = 2;

  double share = 0;    ///< Of its result.
  double floor = 0;    ///< On top of that.
  double sigmoid = 0;  ///< Of a sigmoid, on top of both.

  /// The share that so many steps lose in all.
  double after(double steps) const;
};

/// This thread's. A Frame sets it from its recipe.
Leeway& leeway();

/// Adds the leeway of `steps` operations, and `absolute`, to balls that nobody shares yet. Exact zeros stay.
Balls loosened(Balls balls, double steps = 1, double absolute = 0);

}  // namespace radiance
