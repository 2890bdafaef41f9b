#include "radiance/reference/catalog.hpp"

#include <fmt/core.h>

#include <deque>

#include "ops/ops.hpp"
#include "radiance/core/error.hpp"

namespace radiance {
namespace {

// A deque, so that adding an op moves none.
std::deque<Op>& catalog() {
  static std::deque<Op> ops{
      ops::causal_conv1d_prefill(),
      ops::causal_conv1d_update(),
      ops::skinny_gemm(),
      ops::gdn_gating(),
      ops::l2norm(),
      ops::gated_rmsnorm(),
      ops::gdn_decode(),
      ops::gdn_cumsum(),
      ops::gdn_kkt(),
      ops::gdn_solve_tril(),
      ops::gdn_wu(),
      ops::gdn_chunk_h(),
      ops::gdn_chunk_o(),
      ops::gdn_prefill(),
      ops::gdn_conv_prep(),
      ops::gdn_fused_update(),
      ops::nvfp4_gemv(),
  };
  return ops;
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
  for (const Op& op : catalog()) ops.push_back(&op);
  return ops;
}

const Op& find_op(std::string_view name) {
  std::vector<std::string> names;
  for (const Op& op : catalog()) {
    if (op.name == name) return op;
    names.push_back(op.name);
  }
  throw InputError(fmt::format("there is no op '{}'; the ops are {}", name, join(names, ", ")));
}

const Op& add_op(Op op) {
  for (const Op& existing : catalog()) {
    if (existing.name == op.name) throw InputError(fmt::format("there is already an op '{}'", op.name));
  }
  return catalog().emplace_back(std::move(op));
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
