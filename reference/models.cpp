#include "radiance/reference/models.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "radiance/core/error.hpp"

namespace radiance {
namespace {

Model transformer(Index hidden, Index intermediate, Index vocabulary, Index query_heads, Index kv_heads,
                  Index head_size) {
  return {{"hidden", hidden},           {"intermediate", intermediate}, {"vocabulary", vocabulary},
          {"query_heads", query_heads}, {"kv_heads", kv_heads},         {"attention_head_size", head_size},
          {"rotary_size", head_size},   {"attention_gates", 0},         {"norm_weight_offset", 0}};
}

Model with_delta_net(Model model, Index value_heads) {
  model.insert({{"key_heads", 16}, {"value_heads", value_heads}, {"head_size", 128}, {"taps", 4}});
  model["rotary_size"] = 64;
  model["attention_gates"] = model["norm_weight_offset"] = 1;
  return model;
}

Model with_experts(Model model, Index experts, Index per_token) {
  model.insert(
      {{"experts", experts}, {"experts_per_token", per_token}, {"expert_intermediate", model.at("intermediate")}});
  return model;
}

Model with_norm_offset(Model model) {
  model["norm_weight_offset"] = 1;
  return model;
}

const std::map<std::string, Model>& models() {
  static const std::map<std::string, Model> whole{
      {"gemma-2-9b", with_norm_offset(transformer(3584, 14336, 256000, 16, 8, 256))},
      {"gpt-oss-20b", with_experts(transformer(2880, 2880, 201088, 64, 8, 64), 32, 4)},
      {"llama-2-7b", transformer(4096, 11008, 32000, 32, 32, 128)},
      {"llama-3.1-8b", transformer(4096, 14336, 128256, 32, 8, 128)},
      {"llama-3.1-70b", transformer(8192, 28672, 128256, 64, 8, 128)},
      {"phi-3-mini", transformer(3072, 8192, 32064, 32, 32, 96)},
      {"smollm2-135m", transformer(576, 1536, 49152, 9, 3, 64)},
      {"qwen2.5-7b", transformer(3584, 18944, 152064, 28, 4, 128)},
      {"qwen3-4b", transformer(2560, 9728, 151936, 32, 8, 128)},
      {"qwen3-14b", transformer(5120, 17408, 151936, 40, 8, 128)},
      {"qwen3-30b-a3b", with_experts(transformer(2048, 768, 151936, 32, 4, 128), 128, 8)},
      {"qwen3.5-0.8b", with_delta_net(transformer(1024, 3584, 248320, 8, 2, 256), 16)},
      {"qwen3.5-27b", with_delta_net(transformer(5120, 17408, 248320, 24, 4, 256), 48)},
      {"qwen3.5-35b-a3b", with_experts(with_delta_net(transformer(2048, 512, 248320, 16, 2, 256), 32), 256, 8)},
      {"qwen3-next-80b-a3b", with_experts(with_delta_net(transformer(2048, 512, 151936, 16, 2, 256), 32), 512, 10)},
      {"yi-34b", transformer(7168, 20480, 64000, 56, 8, 128)},
  };
  return whole;
}

// Each weight's rows and columns.
std::vector<std::pair<Index, Index>> linear_layers(const Model& rank) {
  const Index hidden = rank.at("hidden");
  std::vector<std::pair<Index, Index>> layers;
  const auto add_pair = [&](Index widened, Index narrowed) {
    layers.insert(layers.end(), {{widened, hidden}, {hidden, narrowed}});
  };
  if (rank.contains("key_heads")) {
    add_pair(rank.at("qkvz_width"), rank.at("value_heads") * rank.at("head_size"));
    layers.emplace_back(2 * rank.at("value_heads"), hidden);
  }
  add_pair(rank.at("qkv_width"), rank.at("query_heads") * rank.at("attention_head_size"));
  add_pair(2 * rank.at("intermediate"), rank.at("intermediate"));
  if (rank.contains("experts")) {
    layers.emplace_back(rank.at("experts"), hidden);
    add_pair(2 * rank.at("expert_intermediate"), rank.at("expert_intermediate"));
  }
  layers.emplace_back(ceil_div(rank.at("vocabulary"), rank.at("ranks")), hidden);
  return layers;
}

}  // namespace

std::vector<std::string> model_names() {
  std::vector<std::string> names;
  for (const auto& [name, model] : models()) names.push_back(name);
  return names;
}

Model whole_model(std::string_view name) {
  const auto found = models().find(lower_case(name));
  if (found == models().end())
    throw InputError(fmt::format("there is no model '{}'; the models are {}", name, join(model_names(), ", ")));
  return found->second;
}

bool splits_over(const Model& whole, Index ranks) {
  return ranks >= 1 && whole.at("query_heads") % ranks == 0 &&
         (whole.at("kv_heads") % ranks == 0 || ranks % whole.at("kv_heads") == 0) &&
         (!whole.contains("key_heads") || whole.at("key_heads") % ranks == 0);
}

Model on_one_rank(Model whole, Index ranks) {
  if (!splits_over(whole, ranks)) {
    throw InputError(fmt::format(
        "the model's heads do not split over {} ranks: it has {} query heads and {} KV heads{}", ranks,
        whole["query_heads"], whole["kv_heads"],
        whole.contains("key_heads") ? fmt::format(", and {} key heads in its delta net", whole["key_heads"]) : ""));
  }
  Model rank = std::move(whole);
  rank["ranks"] = ranks;
  // Where there are more ranks than heads, each has a copy of one.
  for (const char* size :
       {"key_heads", "value_heads", "query_heads", "kv_heads", "intermediate", "expert_intermediate"}) {
    if (rank.contains(size)) rank[size] = ceil_div(rank[size], ranks);
  }
  rank["qkv_width"] =
      ((1 + rank["attention_gates"]) * rank["query_heads"] + 2 * rank["kv_heads"]) * rank["attention_head_size"];
  if (rank.contains("key_heads")) {
    rank["conv_channels"] = (2 * rank["key_heads"] + rank["value_heads"]) * rank["head_size"];
    rank["qkvz_width"] = rank["conv_channels"] + rank["value_heads"] * rank["head_size"];
  }
  return with_each_layer(rank).front();
}

std::vector<Model> with_each_layer(const Model& rank) {
  std::vector<Model> layers;
  for (const auto& [rows, columns] : linear_layers(rank)) {
    Model& layer = layers.emplace_back(rank);
    layer["out_features"] = rows;
    layer["in_features"] = columns;
  }
  return layers;
}

Narrowing preset_of(const Op& op, const Model& rank, Index tokens) {
  try {
    return op.preset ? op.preset(rank, tokens) : Narrowing();
  } catch (const std::out_of_range&) {
    return {};
  }
}

}  // namespace radiance
