// The GEMM for few weights, which it reads straight into registers.
#pragma once

#include "gemm_share.hpp"

namespace radiance::kernels::gemm {

// A block computes one tile of the output, and its teams split K. Their sums meet in shared memory in a fixed order.
template <class T>
struct DirectGemm {
  static constexpr int splits = 8;
  static constexpr int threads = splits * team_lanes;
  static constexpr int resident_blocks = 2;
  static constexpr int slabs_in_flight = 5;

  struct Shared {
    float partials[splits][side][side + 8];
  };

  Window<T> x, weight;
  View bias, out;
  // Few features would make few blocks. So each token and each feature takes 2^fold rows of the matrix instruction, for
  // as many stretches of K, and a block covers that many times fewer of both.
  int fold;
  int split_columns;
  FeatureShare share;
  bool prefetches;

  // Where a run starts within the columns that a team takes at once.
  static RADIANCE_DEVICE int column_of_run(int run, int fold) {
    return (Slab<T>::row(run) & ((1 << fold) - 1)) * Slab<T>::columns + Slab<T>::column(run);
  }

  // One lane's runs of an operand. Rows that the block does not have repeat its last, and their sums are dropped.
  struct Reader {
    const T* runs[2];

    RADIANCE_DEVICE Reader(const Window<T>& operand, int first, int count, int start, int fold) {
      const int last = smaller(first + count, operand.rows) - 1;
      RADIANCE_UNROLL
      for (int i = 0; i < 2; ++i)
        runs[i] = operand.at(smaller(first + (Slab<T>::row(i) >> fold), last), start + column_of_run(i, fold));
    }

    RADIANCE_DEVICE Slab<T> take_aligned(int width) {
      const Slab<T> slab{
          {*reinterpret_cast<const Fragment<T>*>(runs[0]), *reinterpret_cast<const Fragment<T>*>(runs[1])}};
      for (const T*& run : runs) run += static_cast<unsigned>(width);
      return slab;
    }

    RADIANCE_DEVICE Slab<T> take_masked(Index step, int columns, int fold) {
      Slab<T> slab;
      RADIANCE_UNROLL
      for (int i = 0; i < 2; ++i) {
        slab.runs[i] = gather_run(runs[i], step, columns - column_of_run(i, fold));
        runs[i] += step * (Slab<T>::columns << fold);
      }
      return slab;
    }
  };

  // Adds `count` slabs, in batches whose loads are all in flight together.
  template <int Batch>
  static RADIANCE_DEVICE void add_aligned(Accumulator& sums, Reader& tokens, Reader& features, int count, int width) {
    RADIANCE_NO_UNROLL
    for (; count >= Batch; count -= Batch) {
      Slab<T> left[Batch];
      Slab<T> right[Batch];
      RADIANCE_UNROLL
      for (int i = 0; i < Batch; ++i) {
        right[i] = features.take_aligned(width);
        left[i] = tokens.take_aligned(width);
      }
      RADIANCE_UNROLL
      for (int i = 0; i < Batch; ++i) multiply(sums, left[i], right[i]);
    }
    if constexpr (Batch > 1) {
      if (count > 0) add_aligned<Batch - 1>(sums, tokens, features, count, width);
    }
  }

  // Aligned or not, the same terms are added in the same order.
  RADIANCE_DEVICE Accumulator team_sum(int first_token) const {
    const int width = Slab<T>::columns << fold;
    const int start = team() * split_columns;
    int columns = larger(smaller(split_columns, x.columns - start), 0);
    Reader tokens(x, first_token, side >> fold, start, fold);
    Reader features(weight, share.first(block_index().x), share.count(block_index().x), start, fold);
    Accumulator sums;
    if (x.whole_runs && weight.whole_runs) {
      add_aligned<slabs_in_flight>(sums, tokens, features, columns / Slab<T>::columns >> fold, width);
      columns &= width - 1;
    }
    RADIANCE_NO_UNROLL
    for (; columns > 0; columns -= width)
      multiply(sums, tokens.take_masked(x.step, columns, fold), features.take_masked(weight.step, columns, fold));
    return sums;
  }

  // The weights can be on their way while the kernel before is still running.
  RADIANCE_DEVICE void warm_cache() const {
    if (!prefetches || block_index().y > 0) return;
    RADIANCE_NO_UNROLL
    for (int column = line_columns * thread_index(); column < weight.columns; column += line_columns * threads) {
      RADIANCE_NO_UNROLL
      for (int row = 0; row < share.count(block_index().x); ++row)
        prefetch(weight.at(share.first(block_index().x) + row, column));
    }
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    admit_next_kernel();
    const int first_token = token_block() * (side >> fold);
    const int token_count = smaller(side >> fold, x.rows - first_token);

    // Afterwards a thread adds up one stretch of one feature. Rows of different stretches have no product.
    const int column = thread_index() & (side - 1);
    const int stretch = column & ((1 << fold) - 1);
    const int feature = share.first(block_index().x) + (column >> fold);
    const bool has_feature = column >> fold < share.count(block_index().x);
    const T addend = has_feature && bias ? *bias.at<T>(feature) : T{};

    const Accumulator sums = team_sum(first_token);
    RADIANCE_UNROLL
    for (int e = 0; e < lane_elements; ++e) shared.partials[team()][row_of(e)][column_of(e)] = sums.values[e];
    sync_block();

    if (team() * (team_lanes / side) >= token_count) return;
    const int token = thread_index() / side;
    float total = 0;
    RADIANCE_UNROLL
    for (const auto& partial : shared.partials) total += partial[(token << fold) + stretch][column];
    RADIANCE_NO_UNROLL
    for (int mask = 1; mask < 1 << fold; mask *= 2) total += shuffle_xor(total, mask);
    if (has_feature && stretch == 0 && token < token_count)
      *out.at<T>(first_token + token, feature) = narrow<T>(total + widen(addend));
  }
};

}  // namespace radiance::kernels::gemm
