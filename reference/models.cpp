// The sizes of served models, from which each op's preset picks its shapes.
#include <fmt/core.h>

#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {
namespace {

// Unsharded. key_heads, value_heads, head_size and taps are the delta net's.
const std::map<std::string, Model>& models() {
  const auto qwen = [](Model own) {
    own.insert({{"key_heads", 16}, {"head_size", 128}, {"taps", 4}, {"attention_head_size", 256}});
    return own;
  };
  static const std::map<std::string, Model> whole{
      {"qwen3.5-0.8b", qwen({{"hidden", 1024}, {"value_heads", 16}, {"query_heads", 8}, {"kv_heads", 2}})},
      {"qwen3.5-27b", qwen({{"hidden", 5120}, {"value_heads", 48}, {"query_heads", 24}, {"kv_heads", 4}})},
      {"qwen3.5-35b-a3b", qwen({{"hidden", 2048},
                                {"value_heads", 32},
                                {"query_heads", 16},
                                {"kv_heads", 2},
                                {"experts", 256},
                                {"experts_per_token", 8}})},
      {"qwen3-next-80b-a3b", qwen({{"hidden", 2048},
                                   {"value_heads", 32},
                                   {"query_heads", 16},
                                   {"kv_heads", 2},
                                   {"experts", 512},
                                   {"experts_per_token", 10}})},
  };
  return whole;
}

}  // namespace

std::vector<std::string> model_names() {
  std::vector<std::string> names;
  for (const auto& [name, model] : models()) names.push_back(name);
  return names;
}

Model find_model(std::string_view name, Index tensor_parallel) {
  const auto found = models().find(lower_case(name));
  if (found == models().end())
    throw InputError(fmt::format("there is no model '{}'; the models are {}", name, join(model_names(), ", ")));
  Model model = found->second;
  if (tensor_parallel < 1 || model["key_heads"] % tensor_parallel != 0) {
    throw InputError(
        fmt::format("the {} key heads of {} do not split over {} ranks", model["key_heads"], name, tensor_parallel));
  }
  // Where there are more ranks than heads, each has a copy of one.
  for (const char* heads : {"key_heads", "value_heads", "query_heads", "kv_heads"})
    model[heads] = ceil_div(model[heads], tensor_parallel);
  model["conv_channels"] = (2 * model["key_heads"] + model["value_heads"]) * model["head_size"];
  model["qkvz_width"] = model["conv_channels"] + model["value_heads"] * model["head_size"];
  return model;
}

}  // namespace radiance
