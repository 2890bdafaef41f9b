#pragma once

#include "radiance/core/op.hpp"

namespace radiance::ops {

Op causal_conv1d_prefill();
Op causal_conv1d_update();
Op skinny_gemm();
Op gdn_gating();
Op l2norm();
Op gated_rmsnorm();
Op gdn_decode();
Op gdn_cumsum();
Op gdn_kkt();
Op gdn_solve_tril();
Op gdn_wu();
Op gdn_chunk_h();
Op gdn_chunk_o();
Op gdn_prefill();
Op gdn_conv_prep();
Op gdn_fused_update();
Op nvfp4_gemv();

}  // namespace radiance::ops
