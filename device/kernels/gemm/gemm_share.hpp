// How the blocks of a GEMM share out its output.
#pragma once

#include "../batch.hpp"
#include "radiance/device/matrix_memory.hpp"

namespace radiance::kernels::gemm {

using namespace gpu;
using namespace gpu::matrix;

/// Of 16-bit elements in a line of the cache.
inline constexpr int line_columns = 64;

/// The features, cut into groups that differ by at most one.
class FeatureShare {
 public:
  FeatureShare(int features, int groups) : least_(features / groups), wider_groups_(features % groups) {}

  RADIANCE_DEVICE int first(int group) const { return group * least_ + smaller(group, wider_groups_); }
  RADIANCE_DEVICE int count(int group) const { return least_ + (group < wider_groups_ ? 1 : 0); }

 private:
  int least_;
  int wider_groups_;
};

/// Blocks of tokens lie along y, and then along z. The last few may have no tokens.
inline Grid grid_of(int feature_blocks, int token_blocks) {
  const int layers = blocks_for(token_blocks, 65535);
  return {feature_blocks, blocks_for(token_blocks, layers), layers};
}
RADIANCE_DEVICE int token_block() { return block_index().z * grid_size().y + block_index().y; }

}  // namespace radiance::kernels::gemm
