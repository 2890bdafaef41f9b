// What the chunked delta-rule kernels share: finding a block's chunk, and the triangular algebra within it.
#pragma once

#include "../batch.hpp"
#include "radiance/device/matrix_memory.hpp"

namespace radiance::kernels::chunked {

using namespace gpu;
using namespace gpu::matrix;

inline constexpr int chunk_tokens = 64;
inline constexpr int chunk_tiles = chunk_tokens / side;
/// One team for each 16 tokens of a chunk.
inline constexpr int chunk_threads = chunk_tiles * team_lanes;
/// Of the kernels that hold a state on the chip.
inline constexpr int most_keys = 256;

/// The work of one block.
struct Chunk {
  int sequence;
  int index;  ///< Within the sequence.
  int first;  ///< Token.
  int count;  ///< Zero or less if the block has nothing to do.
  int head;
  int key_head;

  /// The chunk's rows of an operand that has one head per value head, or one per key head.
  template <class T>
  RADIANCE_DEVICE Window<T> of_values(const Matrices<T>& operand) const {
    return operand.window(first, head, count);
  }
  template <class T>
  RADIANCE_DEVICE Window<T> of_keys(const Matrices<T>& operand) const {
    return operand.window(first, key_head, count);
  }
  /// An f32 or 16-bit number per token. Places past the end repeat the last, which keeps decays between them finite.
  RADIANCE_DEVICE float gate(const View& operand, int place) const {
    return operand(first + smaller(place, count - 1), head);
  }
};

/// The host knows only shapes, so it cannot count the chunks. Sequence n gets the slots from cu_seqlens[n] / 64 + n on,
/// which is enough for its chunks and leaves at most one empty.
class Batch {
 public:
  /// Both operands start with [tokens, heads].
  Batch(const Launch& call, std::string_view per_value_head, std::string_view per_key_head)
      : bounds_(&call["cu_seqlens"]),
        sequences_(extent(call, "cu_seqlens", 0) - 1),
        tokens_(extent(call, per_value_head, 0)),
        slots_(sequences_ > 0 ? tokens_ / chunk_tokens + sequences_ : 0),
        heads_(extent(call, per_value_head, 1)),
        ratio_(heads_ / extent(call, per_key_head, 1)) {}

  /// A block for each head of each slot, or of each sequence; `parts` of each.
  Grid chunk_grid(Index parts = 1) const { return {slots_ * heads_, static_cast<int>(parts)}; }
  Grid sequence_grid(Index parts) const { return {sequences_ * heads_, static_cast<int>(parts)}; }

  /// The block of chunk_grid that has this chunk.
  RADIANCE_DEVICE Index block_of(const Chunk& chunk) const {
    return Index{chunk.first / chunk_tokens + chunk.sequence} * heads_ + chunk.head;
  }

  /// The chunk of a block of a chunk_grid. A guess is for warm_cache(): it may be wrong, but its tokens exist.
  template <bool IsGuess = false>
  RADIANCE_DEVICE Chunk find_chunk(int block = block_index().x) const {
    const int slot = block / heads_;
    int low = 0;
    for (int high = sequences_; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_slot(middle, bound<IsGuess>(middle)) <= slot ? low : high) = middle;
    }
    const Chunk sequence = whole_sequence<IsGuess>(low, block);
    Chunk chunk = part(sequence, slot - first_slot(low, sequence.first));
    if (chunk.index < 0) chunk.count = 0;
    return chunk;
  }

  /// In a sequence_grid, this block's sequence, as one chunk of any length.
  RADIANCE_DEVICE Chunk find_sequence() const {
    return whole_sequence<false>(block_index().x / heads_, block_index().x);
  }

  static RADIANCE_DEVICE Chunk part(Chunk sequence, int index) {
    sequence.index = index;
    sequence.first += index * chunk_tokens;
    sequence.count = smaller(sequence.count - index * chunk_tokens, chunk_tokens);
    return sequence;
  }

  /// The chunk's number among those of all sequences. A whole team calls this.
  template <bool IsGuess = false>
  RADIANCE_DEVICE int number_of(const Chunk& chunk) const {
    if (chunk.sequence == 0) return chunk.index;
    int before = 0;
    RADIANCE_NO_UNROLL
    for (int n = lane(); n < chunk.sequence; n += team_lanes)
      before += (bound<IsGuess>(n + 1) - bound<IsGuess>(n) + chunk_tokens - 1) / chunk_tokens;
    for (int mask = 1; mask < team_lanes; mask *= 2) before += shuffle_xor(before, mask);
    return before + chunk.index;
  }

 private:
  template <bool IsGuess>
  RADIANCE_DEVICE int bound(int n) const {
    if (!IsGuess) return bounds_(n);
    return larger(smaller(bounds_.guess(n), tokens_), 0);
  }
  static RADIANCE_DEVICE int first_slot(int sequence, int first_token) { return first_token / chunk_tokens + sequence; }
  template <bool IsGuess>
  RADIANCE_DEVICE Chunk whole_sequence(int n, int block) const {
    const int head = block % heads_;
    const int first = bound<IsGuess>(n);
    return {n, 0, first, bound<IsGuess>(n + 1) - first, head, head / ratio_};
  }

  Integers<int> bounds_;
  int sequences_;
  int tokens_;
  int slots_;
  int heads_;
  int ratio_;
};

/// Declines unless each of these operands that is present is f32.
inline void require_f32(const Launch& call, std::initializer_list<std::string_view> operands) {
  for (const std::string_view name : operands) {
    const Tensor* const tensor = call.find(name);
    if (tensor != nullptr && tensor->format != Format::f32) throw Decline(std::string(name) + " must be f32");
  }
}

inline void require_state_to_fit(const Tensor& keys) {
  if (keys.shape[2] > most_keys) throw Decline("key_size is above " + std::to_string(most_keys));
}

/// The running sums of the log decay at places 2 * lane and 2 * lane + 1. One team computes them.
struct DecaySums {
  float sums[2];

  RADIANCE_DEVICE DecaySums(const View& g, const Chunk& chunk) {
    const int place = 2 * lane();
    const float even = place < chunk.count ? chunk.gate(g, place) : 0;
    const float odd = place + 1 < chunk.count ? chunk.gate(g, place + 1) : 0;
    float through = even + odd;
    RADIANCE_UNROLL
    for (int distance = 1; distance < team_lanes; distance *= 2) {
      const float earlier = shuffle(through, lane() - distance);
      if (lane() >= distance) through += earlier;
    }
    const float before = shuffle(through, lane() - 1);
    sums[0] = lane() > 0 ? before + even : even;
    sums[1] = through;
  }
};

/// This team's row of tiles of a chunk's lower triangular matrix.
struct TriangleRow {
  Accumulator tiles[chunk_tiles];

  /// Adds the products of the team's rows, over one tile of the inner axis, with each tile of rows that `others` gives.
  template <class T, class Others>
  RADIANCE_DEVICE void add(const Fragment<T>& rows, Others others) {
    RADIANCE_UNROLL
    for (int across = 0; across < chunk_tiles; ++across) {
      if (across <= team()) multiply(tiles[across], rows, others(across));
    }
  }
};

/// A tile of products times the decay from its columns to its rows. It is zero above the diagonal, where that decay may
/// overflow.
RADIANCE_DEVICE Accumulator decayed(const Accumulator& products, int down, int across, const float* decay_sums) {
  return map(products, [&](float product, int row, int column) {
    const float value = product * fast_exp(decay_sums[side * down + row] - decay_sums[side * across + column]);
    return across < down || column <= row ? value : 0.0F;
  });
}

/// A tile of the strictly lower triangular A, from the products of the keys.
RADIANCE_DEVICE Accumulator mixing(const Accumulator& products, int down, int across, const float* decay_sums,
                                   const float* beta) {
  return map(decayed(products, down, across, decay_sums), [&](float value, int row, int column) {
    return across < down || column < row ? value * beta[side * down + row] : 0.0F;
  });
}

/// Forward substitution with a diagonal tile of A: replaces `column` by inverse(I + A) * column.
RADIANCE_DEVICE void substitute(const float* corner, int pitch, float (&column)[side]) {
  RADIANCE_UNROLL
  for (int j = 0; j < side; j += 4) {
    RADIANCE_UNROLL
    for (int i = j + 1; i < side; ++i) {
      const auto factors = *reinterpret_cast<const Floats<4>*>(corner + i * pitch + j);
      RADIANCE_UNROLL
      for (int m = 0; m < 4; ++m) {
        if (j + m < i) column[i] -= factors[m] * column[j + m];
      }
    }
  }
}

}  // namespace radiance::kernels::chunked
