// A block computes one small tile of the output, and its teams split K. Their sums meet in shared memory in a fixed
// order, so there is no second launch, no scratch and no atomic.
#include "batch.hpp"
#include "kernels.hpp"
#include "radiance/device/matrix_memory.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;
using namespace gpu::matrix;

constexpr int splits = 8;
constexpr int slabs_in_flight = 5;
constexpr int stages = 6;
// Fetching more than this ahead holds up the loads of the kernel that is still running.
constexpr Index most_prefetched_bytes = Index{4} << 20;

struct Configuration {
  // Few features would make few blocks. So each token and each feature takes 2^fold rows of the matrix instruction, for
  // as many stretches of K, and a block covers that many times fewer of both.
  int fold;
  bool is_staged;  // The operands pass through shared memory. Never with a fold.
  int blocks;      // The features are shared out evenly, at most 16 >> fold to a block.
};

// The choice ignores M, so a token's result does not depend on its batch.
Configuration configuration_for(int features, int inner) {
  constexpr int multiprocessors = 132;  // Of the H100 that the table was tuned on.
  struct Tuned {
    int features, inner;
    Configuration configuration;
  };
  constexpr Tuned table[] = {{48, 5120, {2, false, 12}},
                             {96, 5120, {2, false, 24}},
                             {256, 2048, {1, false, 32}},
                             {1280, 5120, {0, true, 128}}};
  for (const Tuned& tuned : table) {
    if (tuned.features == features && tuned.inner == inner) return tuned.configuration;
  }
  if (inner < 1024) return {0, false, blocks_for(features, side)};
  if (features > 1024) return {0, true, blocks_for(features, side * multiprocessors) * multiprocessors};
  const int fold = features > 128 ? 1 : 2;
  return {fold, false, blocks_for(features, side >> fold)};
}

// A block covers `Tiles` tiles of tokens, and as many of features. Only a staged kernel has more than one.
template <class T, bool IsStaged, int Tiles>
struct Gemm {
  static constexpr int threads = splits * team_lanes;
  static constexpr int resident_blocks = 2;

  struct Stage {
    static constexpr int columns = 4 * side * splits / Tiles;

    Panel<T, side * Tiles, columns> tokens, features;
  };
  union Shared {
    float partials[splits][side * Tiles][side * Tiles + 8];
    std::conditional_t<IsStaged, Stage, char> ring[stages];
  };

  Window<T> x, weight;
  View bias, out;
  int fold;
  int split_columns;
  int block_features;
  int wider_blocks;  // The first blocks have one feature more.
  bool prefetches;

  RADIANCE_DEVICE int first_feature() const {
    return block_index().x * block_features + smaller(block_index().x, wider_blocks);
  }
  RADIANCE_DEVICE int feature_count() const { return block_features + (block_index().x < wider_blocks ? 1 : 0); }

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
  RADIANCE_DEVICE Accumulator direct_sum(int first_token) const {
    const int width = Slab<T>::columns << fold;
    const int start = team() * split_columns;
    int columns = larger(smaller(split_columns, x.columns - start), 0);
    Reader tokens(x, first_token, side >> fold, start, fold);
    Reader features(weight, first_feature(), feature_count(), start, fold);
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

  // Many weights must stream without a pause, which takes more loads in flight than registers can receive.
  RADIANCE_DEVICE void add_staged(Accumulator (&sums)[Tiles * Tiles], Shared& shared, int first_token) const {
    Window<T> tokens = x.from(first_token, 0);
    Window<T> features = weight.from(first_feature(), 0);
    features.rows = feature_count();
    const auto fetch = [&](Stage& stage) {
      if (tokens.columns > 0) {
        stage.features.template fetch<threads, false>(features);
        stage.tokens.template fetch<threads, false>(tokens);
        tokens = tokens.from(0, Stage::columns);
        features = features.from(0, Stage::columns);
      }
      close_copies();
    };
    RADIANCE_NO_UNROLL
    for (int slot = 0; slot < stages - 1; ++slot) fetch(shared.ring[slot]);
    RADIANCE_NO_UNROLL
    for (int rest = x.columns, slot = stages - 1; rest > 0; rest -= Stage::columns) {
      await_own_copies<stages - 2>();
      sync_block();
      fetch(shared.ring[slot]);
      slot = slot + 1 < stages ? slot + 1 : 0;
      const Stage& stage = shared.ring[slot];
      RADIANCE_UNROLL
      for (int k = 0; k < Stage::columns / side; k += splits) {
        Fragment<T> left[Tiles];
        Fragment<T> right[Tiles];
        RADIANCE_UNROLL
        for (int i = 0; i < Tiles; ++i) {
          left[i] = stage.tokens.tile(as_left, i, k + team());
          right[i] = stage.features.tile(as_right, i, k + team());
        }
        RADIANCE_UNROLL
        for (int i = 0; i < Tiles * Tiles; ++i) multiply(sums[i], left[i / Tiles], right[i % Tiles]);
      }
    }
    sync_block();
  }

  // The weights can be on their way while the kernel before is still running.
  RADIANCE_DEVICE void warm_cache() const {
    if (!prefetches || block_index().y > 0) return;
    RADIANCE_NO_UNROLL
    for (int column = 64 * thread_index(); column < weight.columns; column += 64 * threads) {
      RADIANCE_NO_UNROLL
      for (int row = 0; row < feature_count(); ++row) prefetch(weight.at(first_feature() + row, column));
    }
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    admit_next_kernel();
    constexpr int width = side * Tiles;
    const int block_tokens = width >> fold;
    const int first_token = (block_index().z * grid_size().y + block_index().y) * block_tokens;
    const int token_count = smaller(block_tokens, x.rows - first_token);

    // Afterwards a thread adds up one stretch of one feature. Rows of different stretches have no product.
    const int column = thread_index() & (width - 1);
    const int stretch = column & ((1 << fold) - 1);
    const int feature = column >> fold;
    const bool has_feature = feature < feature_count();
    const T addend = has_feature && bias ? *bias.at<T>(first_feature() + feature) : T{};

    Accumulator sums[Tiles * Tiles];
    if constexpr (IsStaged) {
      add_staged(sums, shared, first_token);
    } else {
      sums[0] = direct_sum(first_token);
    }
    RADIANCE_UNROLL
    for (int i = 0; i < Tiles * Tiles; ++i) {
      RADIANCE_UNROLL
      for (int e = 0; e < lane_elements; ++e)
        shared.partials[team()][i / Tiles * side + row_of(e)][i % Tiles * side + column_of(e)] = sums[i].values[e];
    }
    sync_block();

    RADIANCE_UNROLL
    for (int done = 0; done < width; done += threads / width) {
      if (done + team() * (team_lanes / width) >= token_count) return;
      const int token = done + thread_index() / width;
      float total = 0;
      RADIANCE_UNROLL
      for (const auto& partial : shared.partials) total += partial[(token << fold) + stretch][column];
      RADIANCE_NO_UNROLL
      for (int mask = 1; mask < 1 << fold; mask *= 2) total += shuffle_xor(total, mask);
      if (has_feature && stretch == 0 && token < token_count)
        *out.at<T>(first_token + token, first_feature() + feature) = narrow<T>(total + widen(addend));
    }
  }
};

template <class T>
Window<T> whole(const Tensor& tensor) {
  return {reinterpret_cast<T*>(tensor.data),
          tensor.strides[0],
          tensor.strides[1],
          static_cast<int>(tensor.shape[0]),
          static_cast<int>(tensor.shape[1]),
          holds_packs(&tensor, format_of<T>, lane_elements)};
}

template <class T, bool IsStaged, int Tiles = 1>
void launch_as(const Launch& call, const Configuration& configuration) {
  using Kernel = Gemm<T, IsStaged, Tiles>;
  const Window<T> x = whole<T>(call["x"]);
  const Window<T> weight = whole<T>(call["weight"]);
  const int token_blocks = blocks_for(x.rows, side * Tiles >> configuration.fold);
  const int blocks = blocks_for(configuration.blocks, token_blocks > 1 ? Tiles : 1);
  if (blocks == 0 || token_blocks == 0) return;
  const int layers = blocks_for(token_blocks, 65535);
  const Index split_columns = round_up(ceil_div(x.columns, splits), Slab<T>::columns << configuration.fold);
  launch(
      call.stream, {blocks, blocks_for(token_blocks, layers), layers},
      Kernel{x, weight, View(call.find("bias")), View(call["out"]), configuration.fold, static_cast<int>(split_columns),
             weight.rows / blocks, weight.rows % blocks, call["weight"].bytes() <= most_prefetched_bytes});
}

void launch_gemm(const Launch& call) {
  const Configuration configuration = configuration_for(extent(call, "weight", 0), extent(call, "weight", 1));
  with_matrix_type(call, {"x", "weight", "out", call.find("bias") != nullptr ? "bias" : "x"}, [&]<class T>(T) {
  // AMD GPUs cannot copy to shared memory in the background, so staging would only slow them.
#ifndef RADIANCE_HIP
    // Larger tiles add the same terms in the same order.
    if (configuration.is_staged && extent(call, "x", 0) > side) return launch_as<T, true, 2>(call, configuration);
    if (configuration.is_staged) return launch_as<T, true>(call, configuration);
#endif
    launch_as<T, false>(call, configuration);
  });
}

}  // namespace

void add_gemm(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "skinny_gemm",
                     .op = "skinny_gemm",
                     .launch = launch_gemm,
                     .recipe = "plain",
                     .laws = {law::rerun, law::graph, law::layout, law::padding, law::batch}});
}

}  // namespace radiance::kernels
