// Products of 16 x 16 tiles on the matrix units.
//
// A team of 32 lanes holds a tile, 8 elements to a lane. Operands and accumulators are spread over the lanes alike, so
// a product becomes the operand of the next without leaving its registers. Every lane of a team must make each call.
//
//   CUDA      mma.sync and ldmatrix
//   gfx12     WMMA
//   gfx11     WMMA, with shuffles that give it the layout of gfx12
//   others    shuffles and f32 arithmetic, in the layout of gfx12. MFMA would need all 64 lanes on one tile.
#pragma once

#include "radiance/device/elements.hpp"

namespace radiance::gpu::matrix {

inline constexpr int side = 16;
inline constexpr int team_lanes = 32;
inline constexpr int lane_elements = 8;

RADIANCE_DEVICE int team() { return static_cast<int>(static_cast<unsigned>(thread_index()) / team_lanes); }
RADIANCE_DEVICE int lane() { return thread_index() & (team_lanes - 1); }

/// Eight 16-bit elements: a lane's share of an operand, or a run of neighbours in memory.
template <class T>
struct alignas(16) Fragment {
  std::uint32_t words[4];
};

struct Accumulator {
  float values[lane_elements] = {};
};

/// Where in the tile this lane's `element` lies.
#ifdef RADIANCE_CUDA
RADIANCE_DEVICE int row_of(int element) { return (lane() >> 2) + (element & 2) * 4; }
RADIANCE_DEVICE int column_of(int element) { return (lane() & 3) * 2 + (element & 1) + (element & 4) * 2; }
#else
RADIANCE_DEVICE int row_of(int /*element*/) { return lane() & 15; }
RADIANCE_DEVICE int column_of(int element) { return (lane() >> 4) * 8 + element; }
#endif

/// The tile whose elements are `function(value, row, column)`.
template <class Function>
RADIANCE_DEVICE Accumulator map(Accumulator tile, Function function) {
  RADIANCE_UNROLL
  for (int i = 0; i < lane_elements; ++i) tile.values[i] = function(tile.values[i], row_of(i), column_of(i));
  return tile;
}

template <class T>
RADIANCE_DEVICE Accumulator widened(const Fragment<T>& fragment) {
  Accumulator tile;
  RADIANCE_UNROLL
  for (int i = 0; i < lane_elements; ++i)
    tile.values[i] = widen(T{static_cast<std::uint16_t>(fragment.words[i / 2] >> i % 2 * 16)});
  return tile;
}

/// Rounds to nearest even.
template <class T>
RADIANCE_DEVICE Fragment<T> narrowed(const Accumulator& tile) {
  Fragment<T> fragment;
  RADIANCE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float low = tile.values[2 * i];
    const float high = tile.values[2 * i + 1];
#ifdef RADIANCE_CUDA
    if constexpr (std::is_same_v<T, Bf16>) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(fragment.words[i]) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(fragment.words[i]) : "f"(high), "f"(low));
    }
#else
    fragment.words[i] = narrow<T>(low).bits | std::uint32_t{narrow<T>(high).bits} << 16;
#endif
  }
  return fragment;
}

#ifdef RADIANCE_CUDA

RADIANCE_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

#define RADIANCE_LOAD_MATRICES(option, fragment, row)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];"                         \
               : "=r"(fragment.words[0]), "=r"(fragment.words[1]), "=r"(fragment.words[2]), "=r"(fragment.words[3]) \
               : "r"(shared_address(row))                                                                           \
               : "memory")

#endif

/// A tile from shared memory, whose rows are aligned to 16 bytes.
template <class T>
RADIANCE_DEVICE Fragment<T> load(const T* corner, int pitch) {
  const T* const run = corner + (lane() & 15) * pitch + (lane() >> 4) * 8;
#ifdef RADIANCE_CUDA
  Fragment<T> fragment;
  RADIANCE_LOAD_MATRICES("", fragment, run);
  return fragment;
#else
  return *reinterpret_cast<const Fragment<T>*>(run);
#endif
}

template <class T>
RADIANCE_DEVICE Fragment<T> load_transposed(const T* corner, int pitch) {
  Fragment<T> fragment;
#ifdef RADIANCE_CUDA
  RADIANCE_LOAD_MATRICES(".trans", fragment, corner + ((lane() & 7) + (lane() >> 4) * 8) * pitch + (lane() & 8));
#else
  const T* const first = corner + column_of(0) * pitch + row_of(0);
  RADIANCE_UNROLL
  for (int i = 0; i < 4; ++i)
    fragment.words[i] = first[2 * i * pitch].bits | std::uint32_t{first[(2 * i + 1) * pitch].bits} << 16;
#endif
  return fragment;
}

#undef RADIANCE_LOAD_MATRICES

#if defined(RADIANCE_CUDA)

#define RADIANCE_MMA(type, sums, a, b0, b1)                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/// sums += left * transpose(right)
template <class T>
RADIANCE_DEVICE void multiply(Accumulator& sums, const Fragment<T>& left, const Fragment<T>& right) {
  RADIANCE_UNROLL
  for (int half = 0; half < 2; ++half) {
    float* const eight_columns = sums.values + 4 * half;
    if constexpr (std::is_same_v<T, Bf16>) {
      RADIANCE_MMA("bf16", eight_columns, left.words, right.words[half], right.words[half + 2]);
    } else {
      RADIANCE_MMA("f16", eight_columns, left.words, right.words[half], right.words[half + 2]);
    }
  }
}

#undef RADIANCE_MMA

#elif defined(RADIANCE_EMULATOR)

template <class T>
void multiply(Accumulator& sums, const Fragment<T>& left, const Fragment<T>& right) {
  using Four = float __attribute__((vector_size(16), aligned(4)));
  struct Share {
    Four left[2];
    Four right[2];
  };
  static_assert(sizeof(Share) == emulator::exchange_bytes);
  const Accumulator mine[] = {widened(left), widened(right)};
  const auto* const shares = reinterpret_cast<const Share*>(emulator::exchange(mine, sizeof mine, team_lanes));
  const Share* const row = shares + row_of(0);
  const Share* column = shares + column_of(0);
  for (float& sum : sums.values) {
    const Four terms = row[0].left[0] * column[0].right[0] + row[0].left[1] * column[0].right[1] +
                       row[side].left[0] * column[side].right[0] + row[side].left[1] * column[side].right[1];
    sum += (terms[0] + terms[2]) + (terms[1] + terms[3]);
    ++column;
  }
}

#else

template <class T>
struct WholeRow {
  Fragment<T> halves[2];
};

template <class T>
RADIANCE_DEVICE WholeRow<T> whole_row(const Fragment<T>& fragment, int row) {
  WholeRow<T> whole;
  RADIANCE_UNROLL
  for (int i = 0; i < 8; ++i) whole.halves[i / 4].words[i % 4] = shuffle(fragment.words[i % 4], row + i / 4 * side);
  return whole;
}

template <class Element, int Count>
using Registers = Element __attribute__((ext_vector_type(Count)));

// WMMA gives a lane one column of its result, so `right` goes first, and the lane gets one row of ours.
#if defined(__GFX12__)

template <class T>
RADIANCE_DEVICE void multiply(Accumulator& sums, const Fragment<T>& left, const Fragment<T>& right) {
  auto result = bit_cast<Registers<float, 8>>(sums);
  if constexpr (std::is_same_v<T, Bf16>) {
    using Operand = Registers<short, 8>;
    result =
        __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bit_cast<Operand>(right), bit_cast<Operand>(left), result);
  } else {
    using Operand = Registers<_Float16, 8>;
    result =
        __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bit_cast<Operand>(right), bit_cast<Operand>(left), result);
  }
  sums = bit_cast<Accumulator>(result);
}

#elif defined(__GFX11__)

// Both halves of the wave hold whole rows. The even results go to the first half and the odd ones to the second, so
// the rows of `right` are interleaved to match.
template <class T>
RADIANCE_DEVICE void multiply(Accumulator& sums, const Fragment<T>& left, const Fragment<T>& right) {
  const WholeRow<T> first = whole_row(right, row_of(0) % 2 * 8 + row_of(0) / 2);
  const WholeRow<T> second = whole_row(left, row_of(0));
  auto result = bit_cast<Registers<float, 8>>(sums);
  if constexpr (std::is_same_v<T, Bf16>) {
    using Operand = Registers<short, 16>;
    result = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<Operand>(first), bit_cast<Operand>(second), result);
  } else {
    using Operand = Registers<_Float16, 16>;
    result = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<Operand>(first), bit_cast<Operand>(second), result);
  }
  sums = bit_cast<Accumulator>(result);
}

#else

// Hundreds of instructions, so every product calls one copy.
template <class T>
__device__ __attribute__((noinline)) Accumulator shuffled_product(Accumulator sums, Fragment<T> left,
                                                                  Fragment<T> right) {
  const WholeRow<T> row = whole_row(left, row_of(0));
  RADIANCE_UNROLL
  for (int i = 0; i < lane_elements; ++i) {
    const WholeRow<T> column = whole_row(right, column_of(i));
    RADIANCE_UNROLL
    for (int k = 0; k < side; ++k)
      sums.values[i] += widened(row.halves[k / 8]).values[k % 8] * widened(column.halves[k / 8]).values[k % 8];
  }
  return sums;
}

template <class T>
RADIANCE_DEVICE void multiply(Accumulator& sums, const Fragment<T>& left, const Fragment<T>& right) {
  sums = shuffled_product(sums, left, right);
}

#endif
#endif

/// 16 rows of 32 elements, read straight from global memory as two runs of 8 to a lane. The order of the columns is
/// not that of a Fragment, which does not matter to a product of two slabs.
template <class T>
struct Slab {
  static constexpr int columns = 32;

  Fragment<T> runs[2];

#ifdef RADIANCE_CUDA
  static RADIANCE_DEVICE int row(int run) { return (lane() >> 2) + 8 * run; }
  static RADIANCE_DEVICE int column(int /*run*/) { return (lane() & 3) * 8; }
  RADIANCE_DEVICE Fragment<T> half(int i) const {
    return {{runs[0].words[2 * i], runs[1].words[2 * i], runs[0].words[2 * i + 1], runs[1].words[2 * i + 1]}};
  }
#else
  static RADIANCE_DEVICE int row(int /*run*/) { return row_of(0); }
  static RADIANCE_DEVICE int column(int run) { return column_of(0) + side * run; }
  RADIANCE_DEVICE Fragment<T> half(int i) const { return runs[i]; }
#endif
};

template <class T>
RADIANCE_DEVICE void multiply(Accumulator& sums, const Slab<T>& left, const Slab<T>& right) {
  multiply(sums, left.half(0), right.half(0));
  multiply(sums, left.half(1), right.half(1));
}

}  // namespace radiance::gpu::matrix
