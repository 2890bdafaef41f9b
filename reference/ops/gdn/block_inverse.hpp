// The inverse of I + A, for a strictly lower triangular A, from the inverses of its diagonal blocks of 16.
#pragma once

#include "radiance/reference/balls.hpp"

namespace radiance::ops {

/// In f32, one row of blocks after another.
Balls blocked_inverse(const Balls& mixing);

/// What a value may lose where it is narrowed.
struct Loss {
  double share;
  double floor = 0;

  static Loss to_nearest(Format format) { return {ulp(format, 1) / 2, ulp(format, 0) / 2}; }
  static Loss to_tf32() { return {0x1p-10}; }
  /// As balls around zero.
  Balls of(const Balls& values) const;
};

/// By merging neighbouring blocks in any order, where every factor of a product may be narrowed. `as_factor` is A
/// as those products read it.
Balls merged_inverse(const Balls& mixing, const Balls& as_factor, Loss loss);

}  // namespace radiance::ops
