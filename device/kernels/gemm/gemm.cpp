// Chooses a GEMM for a shape. Each adds its partial sums on the chip in a fixed order, so there is no second launch, no
// scratch and no atomic. That order never depends on M, so a token's result does not depend on its batch.
#include <algorithm>
#include <array>

#include "../kernels.hpp"
#include "gemm_direct.hpp"
#include "gemm_streamed.hpp"

namespace radiance::kernels {
namespace {

using namespace gemm;

// Fetching more than this ahead holds up the loads of the kernel that is still running.
constexpr Index most_prefetched_bytes = Index{5} << 20;

template <class T>
Window<T> whole(const Tensor& tensor) {
  return {reinterpret_cast<T*>(tensor.data),
          tensor.strides[0],
          tensor.strides[1],
          static_cast<int>(tensor.shape[0]),
          static_cast<int>(tensor.shape[1]),
          holds_packs(&tensor, format_of<T>, lane_elements)};
}

int fold_for(int features, int inner) {
  if (inner < 1024 || features > 1024) return 0;
  return features > 128 ? 1 : 2;
}

template <class T>
void launch_direct(const Launch& call) {
  using Kernel = DirectGemm<T>;
  const Window<T> x = whole<T>(call["x"]);
  const Window<T> weight = whole<T>(call["weight"]);
  const int fold = fold_for(weight.rows, weight.columns);
  const int blocks = blocks_for(weight.rows, side >> fold);
  const Index split_columns = round_up(ceil_div(x.columns, Kernel::splits), Slab<T>::columns << fold);
  launch(call.stream, grid_of(blocks, blocks_for(x.rows, side >> fold)),
         Kernel{x, weight, View(call.find("bias")), View(call["out"]), fold, static_cast<int>(split_columns),
                FeatureShare(weight.rows, blocks), call["weight"].bytes() <= most_prefetched_bytes});
}

// AMD GPUs cannot copy to shared memory in the background, so streaming would only slow them.
#ifndef RADIANCE_HIP

// For blocks of 16, 32 and 64 tokens. The narrow ones take up to 64 features, and the wide ones 96.
using Tilings = std::array<Tiling, 3>;
constexpr Tilings narrow_tilings{{{1, 4, 1, 1, 128, 5, 5}, {2, 2, 1, 2, 128, 4, 4}, {2, 2, 2, 2, 64, 6, 5}}};
constexpr Tilings wide_tilings{{{1, 6, 1, 1, 64, 7, 6}, {1, 3, 2, 2, 64, 6, 5}, {2, 3, 2, 2, 64, 4, 3}}};

struct Partition {
  int cluster_blocks;
  int groups;  // Of features, one to a cluster.
};

// The larger the clusters, the less of x a block reads. So they are as large as leaves room for all the features.
Partition partition_of(int features, int inner) {
  // A cluster stays within one group of multiprocessors, so those of 4 or 8 blocks cannot reach all of an H100.
  constexpr int reachable = 120;
  constexpr int most_features = wide_tilings[0].features();
  constexpr int least_part_columns = 128;
  for (int blocks = most_cluster_blocks; blocks > 2; blocks /= 2) {
    if (features <= reachable / blocks * most_features && inner >= blocks * least_part_columns)
      return {blocks, reachable / blocks};
  }
  const int blocks = features <= multiprocessors * most_features && inner >= 2 * least_part_columns ? 2 : 1;
  const int wave = multiprocessors / blocks;
  return {blocks, blocks_for(features, Index{wave} * most_features) * wave};
}

template <class T, Tiling Shape, bool IsAligned = true>
void launch_tiled(const Launch& call, Partition partition) {
  const auto [cluster_blocks, groups] = partition;
  const Window<T> x = whole<T>(call["x"]);
  const Window<T> weight = whole<T>(call["weight"]);
  const Index part_columns = round_up(ceil_div(x.columns, cluster_blocks), line_columns);
  const Index first_wave_rows = ceil_div(weight.rows, groups) * std::min(groups * cluster_blocks, multiprocessors);
  launch(
      call.stream, grid_of(groups * cluster_blocks, blocks_for(x.rows, Shape.tokens())),
      StreamedGemm<T, Shape, IsAligned>{x, weight, whole<T>(call["out"]), View(call.find("bias")), cluster_blocks,
                                        static_cast<int>(part_columns), FeatureShare(weight.rows, groups),
                                        static_cast<int>(most_prefetched_bytes / Index{sizeof(T)} / first_wave_rows)});
}

template <class T, Tilings Shapes>
void launch_aligned(const Launch& call, Partition partition) {
  const int tokens = extent(call, "x", 0);
  if (tokens <= Shapes[0].tokens()) return launch_tiled<T, Shapes[0]>(call, partition);
  if (tokens <= Shapes[1].tokens()) return launch_tiled<T, Shapes[1]>(call, partition);
  launch_tiled<T, Shapes[2]>(call, partition);
}

template <class T>
void launch_streamed(const Launch& call) {
  const Window<T> weight = whole<T>(call["weight"]);
  const Partition partition = partition_of(weight.rows, weight.columns);
  if (!weight.whole_runs || !whole<T>(call["x"]).whole_runs || call["out"].strides[1] != 1)
    return launch_tiled<T, wide_tilings[2], false>(call, partition);
  if (weight.rows <= partition.groups * narrow_tilings[0].features())
    return launch_aligned<T, narrow_tilings>(call, partition);
  launch_aligned<T, wide_tilings>(call, partition);
}

template <class T>
bool is_worth_streaming(const Tensor& weight) {
  return weight.shape[0] > 256 && weight.size() >= 1 << 20 &&
         runs_as_on_hopper<StreamedGemm<T, wide_tilings[0], true>>();
}

#endif

void launch_gemm(const Launch& call) {
  with_matrix_type(call, {"x", "weight", "out", call.find("bias") != nullptr ? "bias" : "x"}, [&]<class T>(T) {
    if (call["out"].size() == 0) return;
#ifndef RADIANCE_HIP
    if (is_worth_streaming<T>(call["weight"])) return launch_streamed<T>(call);
#endif
    launch_direct<T>(call);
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
