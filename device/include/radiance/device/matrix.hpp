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

#include "radiance/device/packs.hpp"

namespace radiance::gpu::matrix {

inline constexpr int side = 16;
inline constexpr int team_lanes = 32;
inline constexpr int lane_elements = 8;
/// Of the H100 that the grids are shaped for. Any other count costs only speed.
inline constexpr int multiprocessors = 132;

RADIANCE_DEVICE int team() {
  const auto index = static_cast<int>(static_cast<unsigned>(thread_index()) / team_lanes);
#if defined(__GFX11__) || defined(__GFX12__)
  // WMMA needs every lane enabled, so the compiler must know that a whole wave takes each branch on this.
  return __builtin_amdgcn_readfirstlane(index);
#else
  return index;
#endif
}
RADIANCE_DEVICE int lane() { return thread_index() & (team_lanes - 1); }

/// Orders a team's accesses to shared memory.
RADIANCE_DEVICE void sync_team() {
#ifdef RADIANCE_EMULATOR
  emulator::sync_lanes(team_lanes);
#else
  sync_wave();
#endif
}

/// A barrier of the whole block, which different waves may reach at different places in the code.
RADIANCE_DEVICE void sync_roles() {
#ifdef RADIANCE_CUDA
  asm volatile("barrier.sync 0;" ::: "memory");
#else
  sync_block();
#endif
}

/// Whether to multiply a tile that may hold only zeros. A GPU is faster without the branch, and the emulator with it.
RADIANCE_DEVICE bool is_worth_multiplying([[maybe_unused]] bool has_data) {
#ifdef RADIANCE_EMULATOR
  return has_data;
#else
  return true;
#endif
}

/// Eight 16-bit elements: a lane's share of an operand, or a run of neighbours in memory.
template <class T>
using Fragment = Pack<T, lane_elements>;

struct Accumulator {
  float values[lane_elements] = {};
};

/// The factor of a product that a tile will be. CUDA wants the two in different registers, and a load that knows saves
/// the moves. It is only a hint: the tile is the same either way.
enum Factor : std::uint8_t { as_left, as_right };

/// Between the order of a fragment's words and the order in which a factor wants them, either way.
template <class T>
RADIANCE_DEVICE Fragment<T> reordered([[maybe_unused]] Factor use, Fragment<T> fragment) {
#ifdef RADIANCE_CUDA
  if (use == as_right) return {{{fragment.words[0], fragment.words[2], fragment.words[1], fragment.words[3]}}};
#endif
  return fragment;
}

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
  for (int i = 0; i < lane_elements; ++i) tile.values[i] = fragment[i];
  return tile;
}

/// Rounds to nearest even.
template <class T>
RADIANCE_DEVICE Fragment<T> narrowed(const Accumulator& tile) {
  Fragment<T> fragment;
  RADIANCE_UNROLL
  for (int i = 0; i < 4; ++i) fragment.words[i] = narrow_pair<T>(tile.values[2 * i], tile.values[2 * i + 1]);
  return fragment;
}

#ifdef RADIANCE_CUDA
RADIANCE_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}
#endif

/// A tile from shared memory. `at(row, column)` is the address of an element; each run of 8 is contiguous and aligned.
template <class T, bool Transposes, class Address>
RADIANCE_DEVICE Fragment<T> load(Factor use, Address at) {
  Fragment<T> fragment;
#ifdef RADIANCE_CUDA
  // Each eight lanes name the rows of one quarter.
  const T* const row = Transposes == (use == as_right) ? at(lane() & 15, (lane() >> 4) * 8)
                                                       : at((lane() & 7) + (lane() >> 4) * 8, lane() & 8);
#define RADIANCE_LOAD_QUARTERS(option, words)                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])             \
               : "r"(shared_address(row))                                                   \
               : "memory")
  if constexpr (Transposes) {
    RADIANCE_LOAD_QUARTERS(".trans", fragment.words);
  } else {
    RADIANCE_LOAD_QUARTERS("", fragment.words);
  }
#undef RADIANCE_LOAD_QUARTERS
#else
  if constexpr (Transposes) {
    RADIANCE_UNROLL
    for (int i = 0; i < 4; ++i)
      fragment.words[i] =
          at(column_of(2 * i), row_of(0))->bits | std::uint32_t{at(column_of(2 * i + 1), row_of(0))->bits} << 16;
  } else {
    fragment = *reinterpret_cast<const Fragment<T>*>(at(row_of(0), column_of(0)));
  }
#endif
  return reordered(use, fragment);
}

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
    for (int k = 0; k < side; ++k) sums.values[i] += row.halves[k / 8][k % 8] * column.halves[k / 8][k % 8];
  }
  return sums;
}

template <class T>
RADIANCE_DEVICE void multiply(Accumulator& sums, const Fragment<T>& left, const Fragment<T>& right) {
  sums = shuffled_product(sums, left, right);
}

#endif
#endif

/// An f32 tile as the sum of two 16-bit ones, for products that need about twice the digits of T.
template <class T>
struct Split {
  Fragment<T> high, low;

  Split() = default;
  RADIANCE_DEVICE explicit Split(Accumulator tile) : high(narrowed<T>(tile)) {
    RADIANCE_UNROLL
    for (int i = 0; i < lane_elements; ++i) tile.values[i] -= high[i];
    low = narrowed<T>(tile);
  }
};

template <class T>
RADIANCE_DEVICE void multiply(Accumulator& sums, const Split<T>& left, const Split<T>& right) {
  multiply(sums, left.low, right.high);
  multiply(sums, left.high, right.low);
  multiply(sums, left.high, right.high);
}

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
    return {{{runs[0].words[2 * i], runs[1].words[2 * i], runs[0].words[2 * i + 1], runs[1].words[2 * i + 1]}}};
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
