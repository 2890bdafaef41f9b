// A block computes one small tile of the output. Its 16 teams split K, and read their operands straight into registers.
// Their sums meet in shared memory in a fixed order, so there is no second launch, no scratch and no atomic.
#include "kernels.hpp"
#include "radiance/device/matrix_memory.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;
using namespace gpu::matrix;

// Few features would make few blocks. So each token and each feature takes 2^fold rows of the matrix instruction, for
// as many stretches of K, and a block covers that many times fewer of both.
struct Configuration {
  int fold;
  int features;  // Of a block, at most 16 >> fold.
};

// The choice ignores M, so a token's result does not depend on its batch.
Configuration configuration_for(Index features, Index inner) {
  struct Tuned {
    Index features, inner;
    Configuration configuration;
  };
  constexpr Tuned table[] = {{48, 5120, {3, 2}}, {96, 5120, {2, 4}}, {256, 2048, {1, 8}}, {1280, 5120, {0, 10}}};
  for (const Tuned& tuned : table) {
    if (tuned.features == features && tuned.inner == inner) return tuned.configuration;
  }
  const int fold = inner < 1024 || features > 512 ? 0 : features > 128 ? 1 : 2;
  return {fold, side >> fold};
}

template <class T>
struct Gemm {
  static constexpr int splits = 16;
  static constexpr int threads = splits * team_lanes;
  static constexpr int slabs_in_flight = 5;

  struct Shared {
    float partials[splits][side][side + 1];
  };

  Window<T> x, weight;
  View bias, out;
  Configuration configuration;

  // One lane's runs of an operand.
  struct Reader {
    const T* rows[2];
    int columns[2];
    int ends[2];  // Zero for a row that the block does not have.
    Index step;

    RADIANCE_DEVICE Reader(const Window<T>& operand, int first, int count, int fold) : step(operand.step) {
      RADIANCE_UNROLL
      for (int run = 0; run < 2; ++run) {
        const int item = Slab<T>::row(run) >> fold;
        const int stretch = Slab<T>::row(run) - (item << fold);
        columns[run] = stretch * Slab<T>::columns + Slab<T>::column(run);
        rows[run] = operand.at(first + item, columns[run]);
        ends[run] = item < count && first + item < operand.rows ? operand.columns : 0;
      }
    }

    template <bool WholeRuns>
    RADIANCE_DEVICE Slab<T> read(int start) const {
      Slab<T> slab{};
      RADIANCE_UNROLL
      for (int run = 0; run < 2; ++run) {
        const int left = ends[run] - columns[run] - start;
        if constexpr (WholeRuns) {
          if (left > 0) slab.runs[run] = *reinterpret_cast<const Fragment<T>*>(rows[run] + start);
        } else {
          slab.runs[run] = gather_run(rows[run] + start * step, step, left);
        }
      }
      return slab;
    }
  };

  // Either form adds the same terms in the same order.
  template <bool WholeRuns>
  RADIANCE_DEVICE Accumulator split_sum(const Reader& tokens, const Reader& features) const {
    constexpr int depth = WholeRuns ? slabs_in_flight : 1;
    const int width = Slab<T>::columns << configuration.fold;
    const int stride = splits * width;
    Accumulator sums;
    for (int start = team() * width; start < x.columns; start += depth * stride) {
      Slab<T> left[depth];
      Slab<T> right[depth];
      RADIANCE_UNROLL
      for (int i = 0; i < depth; ++i) right[i] = features.template read<WholeRuns>(start + i * stride);
      RADIANCE_UNROLL
      for (int i = 0; i < depth; ++i) left[i] = tokens.template read<WholeRuns>(start + i * stride);
      RADIANCE_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (start + i * stride < x.columns) multiply(sums, left[i], right[i]);
      }
    }
    return sums;
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const int fold = configuration.fold;
    const int block_tokens = side >> fold;
    const int first_token = (block_index().z * grid_size().y + block_index().y) * block_tokens;
    const int first_feature = block_index().x * configuration.features;
    const Reader tokens(x, first_token, block_tokens, fold);
    const Reader features(weight, first_feature, configuration.features, fold);

    // Afterwards a thread adds up one stretch of one output. Rows of different stretches have no product.
    const int stretch = thread_index() & ((1 << fold) - 1);
    const int feature = (thread_index() & (side - 1)) >> fold;
    const int token = thread_index() / side;
    const bool is_output = token < block_tokens && first_token + token < x.rows && feature < configuration.features &&
                           first_feature + feature < weight.rows;
    const T addend = is_output && bias ? *bias.at<T>(first_feature + feature) : T{};

    const Accumulator sums =
        x.whole_runs && weight.whole_runs ? split_sum<true>(tokens, features) : split_sum<false>(tokens, features);
    RADIANCE_UNROLL
    for (int i = 0; i < lane_elements; ++i) shared.partials[team()][row_of(i)][column_of(i)] = sums.values[i];
    sync_block();

    if (team() * team_lanes >= block_tokens * side) return;
    float total = 0;
    RADIANCE_UNROLL
    for (const auto& partial : shared.partials)
      total += partial[(token << fold) + stretch][(feature << fold) + stretch];
    for (int mask = 1; mask < 1 << fold; mask *= 2) total += shuffle_xor(total, mask);
    if (is_output && stretch == 0)
      *out.at<T>(first_token + token, first_feature + feature) = narrow<T>(total + widen(addend));
  }
};

template <class T>
Window<T> whole(const Tensor& tensor) {
  return {
      reinterpret_cast<T*>(tensor.data), tensor.strides[0],     tensor.strides[1], static_cast<int>(tensor.shape[0]),
      static_cast<int>(tensor.shape[1]), has_whole_runs(tensor)};
}

void launch_gemm(const Launch& call) {
  const Tensor& x = call["x"];
  const Tensor& weight = call["weight"];
  const Tensor* const bias = call.find("bias");
  const Configuration configuration = configuration_for(weight.shape[0], weight.shape[1]);
  const Index token_blocks = ceil_div(x.shape[0], side >> configuration.fold);
  const Index layers = std::max<Index>(ceil_div(token_blocks, 65535), 1);
  const Grid grid{static_cast<int>(ceil_div(weight.shape[0], configuration.features)),
                  static_cast<int>(ceil_div(token_blocks, layers)), static_cast<int>(layers)};
  with_matrix_type(call, {"x", "weight", "out", bias != nullptr ? "bias" : "x"}, [&]<class T>(T) {
    launch(call.stream, grid, Gemm<T>{whole<T>(x), whole<T>(weight), View(bias), View(call["out"]), configuration});
  });
}

}  // namespace

void add_gemm(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "skinny_gemm", .op = "skinny_gemm", .launch = launch_gemm, .recipe = "plain"});
}

}  // namespace radiance::kernels
