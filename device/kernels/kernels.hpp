#pragma once

#include "radiance/core/kernel.hpp"

namespace radiance::kernels {

void add_embedding(std::vector<Kernel>& kernels);
void add_rmsnorm(std::vector<Kernel>& kernels);
void add_act_and_mul(std::vector<Kernel>& kernels);
void add_rope(std::vector<Kernel>& kernels);
void add_quantize(std::vector<Kernel>& kernels);
void add_moe_route(std::vector<Kernel>& kernels);
void add_sampling(std::vector<Kernel>& kernels);
void add_conv(std::vector<Kernel>& kernels);
void add_gemm(std::vector<Kernel>& kernels);
void add_quantised_gemms(std::vector<Kernel>& kernels);
void add_kv_cache_write(std::vector<Kernel>& kernels);
void add_attention(std::vector<Kernel>& kernels);
void add_moe_experts(std::vector<Kernel>& kernels);
void add_norms_and_gates(std::vector<Kernel>& kernels);
void add_gdn_decode(std::vector<Kernel>& kernels);
void add_gdn_stages(std::vector<Kernel>& kernels);
void add_gdn_prefill(std::vector<Kernel>& kernels);
void add_gdn_conv_prep(std::vector<Kernel>& kernels);
void add_nvfp4(std::vector<Kernel>& kernels);

/// An explicit list, because linkers drop objects that only register themselves.
inline std::vector<Kernel> built_in() {
  std::vector<Kernel> kernels;
  for (const auto add :
       {add_conv, add_gemm, add_norms_and_gates, add_gdn_decode, add_gdn_stages, add_gdn_prefill, add_gdn_conv_prep,
        add_nvfp4, add_embedding, add_rmsnorm, add_act_and_mul, add_rope, add_quantize, add_moe_route, add_sampling,
        add_quantised_gemms, add_kv_cache_write, add_attention, add_moe_experts})
    add(kernels);
  return kernels;
}

}  // namespace radiance::kernels
