// The threads of a block that share one row. How many they are depends on the row's length alone, so a row has the
// same bits in any batch.
#pragma once

#include <bit>

#include "batch.hpp"

namespace radiance::kernels {

struct Teams {
  static constexpr int threads = 256;
  struct Shared {
    float partials[threads / 32];
  };

  int rows;
  int lanes;  ///< In each team: a power of two.
  int lane_bits = std::countr_zero(static_cast<unsigned>(lanes));
  int block_rows = threads / lanes;  ///< A kernel with smaller blocks lowers it.

  /// A team has about one thread for each of `items`.
  Teams(int row_count, Index items)
      : rows(row_count), lanes(static_cast<int>(std::bit_ceil<std::uint64_t>(std::clamp<Index>(items, 1, threads)))) {}

  int blocks() const { return blocks_for(rows, block_rows); }
  RADIANCE_DEVICE int lane() const { return gpu::thread_index() & (lanes - 1); }
  /// A team past the last row must still reach every reduction.
  RADIANCE_DEVICE int row() const { return first_row() + (gpu::thread_index() >> lane_bits); }
  /// Of the block.
  RADIANCE_DEVICE int first_row() const { return gpu::block_index().x * block_rows; }

  /// Over each aligned group of up to 32 lanes.
  template <int Mask = 1, class Join>
  static RADIANCE_DEVICE float reduce_lanes(float value, int width, const Join& join) {
    if constexpr (Mask < 32) {
      if (Mask < width) return reduce_lanes<2 * Mask>(join(value, gpu::shuffle_xor(value, Mask)), width, join);
    }
    return value;
  }

  template <class Join>
  RADIANCE_DEVICE float reduce(Shared& shared, float value, const Join& join) const {
    if (lanes <= 32) return reduce_lanes(value, lanes, join);
    value = reduce_lanes(value, 32, join);
    if (gpu::thread_index() % 32 == 0) shared.partials[gpu::thread_index() / 32] = value;
    gpu::sync_block();
    value = shared.partials[(gpu::thread_index() - lane()) / 32 + (lane() & (lanes / 32 - 1))];
    gpu::sync_block();
    return reduce_lanes(value, gpu::smaller(lanes / 32, threads / 32), join);
  }
};

struct Sum {
  RADIANCE_DEVICE float operator()(float left, float right) const { return left + right; }
};
/// Passes over a NaN.
struct Largest {
  RADIANCE_DEVICE float operator()(float left, float right) const { return fmaxf(left, right); }
};

}  // namespace radiance::kernels
