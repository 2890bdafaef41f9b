// Binds the entry points of entry_points.h to the ops gdn_kkt_solve, gdn_chunk_scan and gdn_decode.
#include <radiance/plugin.hpp>
#include <stdexcept>

#include "entry_points.h"

namespace {

using radiance::plugin::Call;

// "hip" for a library that runs on the card.
constexpr const char* backend = "host";

dn_batch batch_of(const Call& call, const char* per_value_head) {
  const auto starts = call.optional("cu_seqlens");
  return {static_cast<int>(starts ? starts.size(0) - 1 : call["slot"].size(0)), static_cast<int>(call["k"].size(1)),
          static_cast<int>(call[per_value_head].size(1)), starts ? starts.data<int32_t>() : nullptr,
          call.stream<void*>()};
}

void check(int status) {
  if (status != 0) throw std::runtime_error("the library returned " + std::to_string(status));
}

void kkt_solve(const Call& call) {
  check(dn_kkt_solve(batch_of(call, "g"), call["k"].data<bf16>(), call["beta"].data<float>(), call["g"].data<float>(),
                     call["out"].data<bf16>()));
}

void chunk_scan(const Call& call) {
  check(dn_chunk_scan(batch_of(call, "g"), call["q"].data<bf16>(), call["k"].data<bf16>(), call["v"].data<bf16>(),
                      call["A"].data<bf16>(), call["beta"].data<float>(), call["g"].data<float>(),
                      static_cast<float>(call.real("scale")), call["initial_state"].data<float>(),
                      call["final_state"].data<float>(), call["out"].data<bf16>()));
}

void recurrent_update(const Call& call) {
  check(dn_recurrent_update(batch_of(call, "v"), call["q"].data<bf16>(), call["k"].data<bf16>(), call["v"].data<bf16>(),
                            call["a"].data<bf16>(), call["b"].data<bf16>(), call["A_log"].data<float>(),
                            call["dt_bias"].data<float>(), static_cast<float>(call.real("scale")),
                            call["slot"].data<int32_t>(), call["state"].data<float>(), call["z"].data<bf16>(),
                            call["norm_weight"].data<bf16>(), static_cast<float>(call.real("norm_eps")),
                            call["out"].data<bf16>()));
}

}  // namespace

// What the library fixes, it declares, so every generated case is one that it can run.
RADIANCE_PLUGIN(plugin) {
  const std::string geometry = "dtype=bf16 key_size=128 layout=dense ";
  plugin.add("dn_kkt_solve", "gdn_kkt_solve", backend, kkt_solve).serves(geometry + "beta_dtype=f32");
  plugin.add("dn_chunk_scan", "gdn_chunk_scan", backend, chunk_scan)
      .serves(geometry + "value_size=128 beta_dtype=f32 initial_state=yes");
  // Only a kernel that says z=yes is given the gated norm.
  plugin.add("dn_recurrent_update", "gdn_decode", backend, recurrent_update)
      .serves(geometry + "value_size=128 mode=plain l2norm=1 state_dtype=f32 dt_bias_dtype=f32 null_slot=-1")
      .serves("z=yes norm_eps=1e-6 norm_eps=1e-5");
}
