#include "radiance/reference/catalog.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "ops/ops.hpp"
#include "radiance/core/error.hpp"

namespace radiance {
namespace {

// An op is declared when it is first needed. Declaring all of them takes longer than judging a small call.
struct Entry {
  std::string name;
  const Op& (*built_in)() = nullptr;
  std::shared_ptr<const Op> added;

  const Op& op() const { return added ? *added : built_in(); }
};

template <Op (*Declare)()>
const Op& declared() {
  static const Op op = Declare();
  return op;
}

std::vector<Entry>& catalog() {
  static std::vector<Entry> entries{
      {"causal_conv1d_prefill", declared<ops::causal_conv1d_prefill>},
      {"causal_conv1d_update", declared<ops::causal_conv1d_update>},
      {"skinny_gemm", declared<ops::skinny_gemm>},
      {"gdn_gating", declared<ops::gdn_gating>},
      {"l2norm", declared<ops::l2norm>},
      {"gated_rmsnorm", declared<ops::gated_rmsnorm>},
      {"gdn_decode", declared<ops::gdn_decode>},
      {"gdn_cumsum", declared<ops::gdn_cumsum>},
      {"gdn_kkt", declared<ops::gdn_kkt>},
      {"gdn_solve_tril", declared<ops::gdn_solve_tril>},
      {"gdn_wu", declared<ops::gdn_wu>},
      {"gdn_chunk_h", declared<ops::gdn_chunk_h>},
      {"gdn_chunk_o", declared<ops::gdn_chunk_o>},
      {"gdn_prefill", declared<ops::gdn_prefill>},
      {"gdn_conv_prep", declared<ops::gdn_conv_prep>},
      {"gdn_fused_update", declared<ops::gdn_fused_update>},
      {"nvfp4_gemv", declared<ops::nvfp4_gemv>},
  };
  return entries;
}

const std::vector<Model>& models() {
  static const std::vector<Model> whole{
      {"qwen3.5-0.8b", 1024, 16, 16, 128, 4},
      {"qwen3.5-27b", 5120, 16, 48, 128, 4},
      {"qwen3.5-35b-a3b", 2048, 16, 32, 128, 4},
      {"qwen3-next-80b-a3b", 2048, 16, 32, 128, 4},
  };
  return whole;
}

}  // namespace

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

std::vector<std::string> model_names() {
  std::vector<std::string> names;
  for (const Model& model : models()) names.push_back(model.name);
  return names;
}

Model find_model(std::string_view name, Index tensor_parallel) {
  for (Model model : models()) {
    if (model.name != lower_case(name)) continue;
    if (tensor_parallel < 1 || model.key_heads % tensor_parallel != 0) {
      throw InputError(
          fmt::format("the {} key heads of {} do not split over {} ranks", model.key_heads, name, tensor_parallel));
    }
    model.key_heads /= tensor_parallel;
    model.value_heads /= tensor_parallel;
    return model;
  }
  throw InputError(fmt::format("there is no model '{}'; the models are {}", name, join(model_names(), ", ")));
}

}  // namespace radiance
