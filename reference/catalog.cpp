#include "radiance/reference/catalog.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "radiance/core/error.hpp"

namespace radiance::ops {

// An op is declared when it is first needed. Declaring all of them takes longer than judging a small call.
struct Entry {
  std::string name;
  const Op& (*built_in)() = nullptr;
  std::shared_ptr<const Op> added;

  const Op& op() const { return added ? *added : built_in(); }
};

// The op that the function of this name declares, in some file under ops/.
#define BUILT_IN(name)             \
  Entry {                          \
    #name, []() -> const Op& {     \
      extern Op name();            \
      static const Op op = name(); \
      return op;                   \
    }                              \
  }

static std::vector<Entry>& catalog() {
  static std::vector<Entry> entries{
      // clang-format off
      BUILT_IN(causal_conv1d_prefill),
      BUILT_IN(causal_conv1d_update),
      BUILT_IN(skinny_gemm),
      BUILT_IN(gdn_gating),
      BUILT_IN(l2norm),
      BUILT_IN(gated_rmsnorm),
      BUILT_IN(gdn_decode),
      BUILT_IN(gdn_cumsum),
      BUILT_IN(gdn_kkt),
      BUILT_IN(gdn_solve_tril),
      BUILT_IN(gdn_wu),
      BUILT_IN(gdn_chunk_h),
      BUILT_IN(gdn_chunk_o),
      BUILT_IN(gdn_kkt_solve),
      BUILT_IN(gdn_chunk_scan),
      BUILT_IN(gdn_prefill),
      BUILT_IN(gdn_conv_prep),
      BUILT_IN(gdn_fused_update),
      BUILT_IN(nvfp4_gemv),
      BUILT_IN(embedding),
      BUILT_IN(rmsnorm),
      BUILT_IN(act_and_mul),
      BUILT_IN(rope),
      BUILT_IN(qk_norm_rope),
      BUILT_IN(quantize),
      BUILT_IN(rmsnorm_quant),
      BUILT_IN(act_and_mul_quant),
      BUILT_IN(argmax),
      BUILT_IN(top_k_top_p),
      BUILT_IN(scaled_gemm),
      BUILT_IN(int4_gemm),
      BUILT_IN(kv_cache_write),
      BUILT_IN(paged_attention),
      BUILT_IN(merge_attention_states),
      BUILT_IN(moe_experts),
      BUILT_IN(moe_route),
      // clang-format on
  };
  return entries;
}

}  // namespace radiance::ops

namespace radiance {

using ops::catalog;
using ops::Entry;

std::vector<const Op*> all_ops() {
  std::vector<const Op*> ops;
  for (const Entry& entry : catalog()) ops.push_back(&entry.op());
  return ops;
}

const Op& find_op(std::string_view name) {
  std::vector<std::string> names;
  for (const Entry& entry : catalog()) {
    if (entry.name == name) return entry.op();
    names.push_back(entry.name);
  }
  throw InputError(fmt::format("there is no op '{}'; the ops are {}", name, join(names, ", ")));
}

const Op& add_op(Op op) {
  for (const Entry& existing : catalog()) {
    if (existing.name == op.name) throw InputError(fmt::format("there is already an op '{}'", op.name));
  }
  return catalog().emplace_back(Entry{op.name, nullptr, std::make_shared<const Op>(std::move(op))}).op();
}

const Op& replace_op(Op op) {
  static std::vector<std::shared_ptr<const Op>> replaced;
  const auto entry = std::ranges::find(catalog(), op.name, &Entry::name);
  if (entry == catalog().end() || !entry->added) return add_op(std::move(op));
  replaced.push_back(std::exchange(entry->added, std::make_shared<const Op>(std::move(op))));
  return entry->op();
}

}  // namespace radiance
