// The sizes of served models, from which each op's preset picks its shapes.
//
// Every model has:  hidden, intermediate (of its MLP, or of its shared expert), vocabulary, query_heads, kv_heads,
//                   attention_head_size, rotary_size, attention_gates (1 if each head's q is followed by a gate) and
//                   norm_weight_offset (1 if its norms multiply by 1 + weight).
// One with experts: experts, experts_per_token and expert_intermediate.
// A delta net:      key_heads, value_heads, head_size and taps.
// On a rank, also:  ranks, qkv_width, a delta net's conv_channels and qkvz_width, and the weight of one linear layer as
//                   out_features by in_features. Only hidden, vocabulary, the experts and the sizes of heads stay
//                   whole.
#pragma once

#include "radiance/core/op.hpp"

namespace radiance {

std::vector<std::string> model_names();
/// Unsharded. Throws an InputError that lists the models.
Model whole_model(std::string_view name);
bool splits_over(const Model& whole, Index ranks);
/// Its linear layer is the first of a block. Throws an InputError if the heads do not split.
Model on_one_rank(Model whole, Index ranks);
inline Model find_model(std::string_view name, Index ranks) { return on_one_rank(whole_model(name), ranks); }
/// The rank once for each of its linear layers.
std::vector<Model> with_each_layer(const Model& rank);

/// Empty if the op has no preset, or the model lacks a size that the preset asks for.
Narrowing preset_of(const Op& op, const Model& rank, Index tokens);

}  // namespace radiance
