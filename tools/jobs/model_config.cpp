#include "model_config.hpp"

#include <fmt/format.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "radiance/core/error.hpp"

namespace radiance {
namespace {

using Json = nlohmann::json;
using Keys = std::vector<std::string>;

constexpr double largest_size = 1 << 24;

// Under the first of the names that families of models give it. Null stands for none, and so does 0.
std::optional<Index> find_size(const Json& config, const Keys& keys) {
  for (const std::string& key : keys) {
    const Json value = config.value(key, Json());
    if (value.is_null() || value == 0) continue;
    const double size = value.is_number() ? value.get<double>() : 0;
    if (size < 1 || size > largest_size || size != std::floor(size))
      throw InputError(fmt::format("{} must be a whole number from 1 to 2^24, not {}", key, value.dump()));
    return static_cast<Index>(size);
  }
  return std::nullopt;
}

Index size_of(const Json& config, const Keys& keys) {
  if (const std::optional<Index> size = find_size(config, keys)) return *size;
  throw InputError(fmt::format("it gives no {}", keys.front()));
}

void require_multiple(const Model& model, const char* size, const char* of) {
  if (model.at(size) % model.at(of) != 0)
    throw InputError(fmt::format("its {} {} are no multiple of its {} {}", model.at(size), size, model.at(of), of));
}

Index rotary_size(const Json& config, Index head_size) {
  const Json nested = config.value("rope_parameters", Json());
  const Json share =
      (nested.contains("partial_rotary_factor") ? nested : config).value("partial_rotary_factor", Json());
  if (share.is_null()) return head_size;
  if (!share.is_number() || share <= 0 || share > 1)
    throw InputError(fmt::format("partial_rotary_factor must be above 0 and at most 1, not {}", share.dump()));
  return static_cast<Index>(static_cast<double>(head_size) * share.get<double>());
}

Model model_of(const Json& whole) {
  if (!whole.is_object()) throw InputError("it holds no JSON object");
  // A model with a vision tower keeps its language model apart.
  const Json& config = whole.value("text_config", Json()).is_object() ? whole["text_config"] : whole;
  if (find_size(config, {"kv_lora_rank"}))
    throw InputError("it has latent attention (kv_lora_rank), whose layers cannot be derived here; use --set");
  Model model{{"hidden", size_of(config, {"hidden_size", "n_embd", "d_model"})},
              {"vocabulary", size_of(config, {"vocab_size"})},
              {"query_heads", size_of(config, {"num_attention_heads", "n_head", "n_heads"})}};
  model["kv_heads"] = find_size(config, {"num_key_value_heads"}).value_or(model["query_heads"]);
  require_multiple(model, "query_heads", "kv_heads");
  model["attention_head_size"] =
      find_size(config, {"head_dim"}).value_or(ceil_div(model["hidden"], model["query_heads"]));
  model["rotary_size"] = rotary_size(config, model["attention_head_size"]);
  Keys mlp{"intermediate_size", "n_inner", "ffn_dim"};
  if (const auto experts = find_size(config, {"num_experts", "num_local_experts", "n_routed_experts"})) {
    model["experts"] = *experts;
    model["experts_per_token"] = size_of(config, {"num_experts_per_tok"});
    model["expert_intermediate"] = size_of(config, {"moe_intermediate_size", "intermediate_size"});
    mlp = {"shared_expert_intermediate_size", "moe_intermediate_size", "intermediate_size"};
  }
  model["intermediate"] = size_of(config, mlp);
  const bool has_delta_net = find_size(config, {"linear_num_value_heads"}).has_value();
  if (has_delta_net) {
    model["key_heads"] = size_of(config, {"linear_num_key_heads"});
    model["value_heads"] = size_of(config, {"linear_num_value_heads"});
    model["head_size"] = size_of(config, {"linear_key_head_dim"});
    model["taps"] = size_of(config, {"linear_conv_kernel_dim"});
    require_multiple(model, "value_heads", "key_heads");
    if (size_of(config, {"linear_value_head_dim"}) != model["head_size"])
      throw InputError("its linear_key_head_dim and linear_value_head_dim differ; use --set key_size and value_size");
  }
  const Json type = config.value("model_type", Json());
  const Json has_gates = config.value("attn_output_gate", Json());
  model["attention_gates"] = (has_gates.is_boolean() ? has_gates.get<bool>() : has_delta_net) ? 1 : 0;
  model["norm_weight_offset"] =
      has_delta_net || (type.is_string() && type.get<std::string>().starts_with("gemma")) ? 1 : 0;
  return model;
}

}  // namespace

Model load_model(const std::string& name) {
  if (contains(model_names(), lower_case(name))) return whole_model(name);
  std::error_code ignored;
  if (!std::filesystem::exists(name, ignored)) {
    throw InputError(fmt::format("there is no model '{}': it is no file or folder, and the built-in models are {}",
                                 name, join(model_names(), ", ")));
  }
  const std::filesystem::path path = std::filesystem::is_directory(name, ignored)
                                         ? std::filesystem::path(name) / "config.json"
                                         : std::filesystem::path(name);
  std::ifstream file(path);
  if (!file || std::filesystem::is_directory(path, ignored))
    throw InputError(fmt::format("cannot read {}", path.string()));
  try {
    std::string text(std::istreambuf_iterator<char>(file), {});
    // Python writes these, though JSON has no such words.
    for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
      for (std::size_t at = 0; (at = text.find(word, at)) != std::string::npos;) text.replace(at, word.size(), "null");
    }
    return model_of(Json::parse(text, nullptr, true, true));
  } catch (const Json::exception& error) {
    throw InputError(fmt::format("{} is not valid JSON: {}", path.string(), error.what()));
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path.string(), error.what()));
  }
}

}  // namespace radiance
