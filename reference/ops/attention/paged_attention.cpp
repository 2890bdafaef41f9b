#include <cmath>

#include "../common.hpp"
#include "fills.hpp"

namespace radiance::ops {

Op paged_attention() {
  OpBuilder op("paged_attention", "Attention of new tokens over a paged cache: prefill, decode or both.",
               "query i of n is at p = kv_length - n + i, and sees the keys p - window < j <= p of head h / ratio\n"
               "s[j] = scale * (q_scale q) . (k_scale k[j]);  with a softcap, s = softcap * tanh(s / softcap)\n"
               "z = exp(sinks[h]) + sum of exp(s);  out = sum of exp(s[j]) / z * (v_scale v[j]);  lse = ln z");
  declare_dtype(op, false);
  op.choice({"cache_dtype", "The format of both caches", {"dtype", "dtype", "dtype", "e4m3fn", "e4m3fn", "e4m3fnuz"}});
  op.choice({"q_dtype", "The format of q", {"dtype", "dtype", "dtype", "cache_dtype"}});
  attention_fills::declare_scores(op);
  const PackedBatch batch = declare_ragged(op, {.longest = 600, .edges = {16, 32, 64, 128, 256}, .extreme = 4200});
  const PagedKeys paged = declare_paged_cache(op, batch);
  const Axis head_size = op.axis({.name = "head_size",
                                  .item = "channel",
                                  .doc = "D",
                                  .max = 256,
                                  .edges = {32, 64, 64, 72, 96, 128, 128, 192, 256},
                                  .on_edge = 0.85});
  const Axis kv_heads = op.axis({.name = "kv_heads", .item = "head", .doc = "HKV", .max = 8, .edges = {1, 2}});
  const Axis ratio =
      op.axis({.name = "ratio", .doc = "query heads per KV head", .max = 16, .edges = {1, 2, 4, 6, 8}, .on_edge = 0.7});
  const Axis heads =
      op.derived("query_heads", "head", "kv_heads * ratio", [=](const Sizes& s) { return s[kv_heads] * s[ratio]; });
  op->axes[ratio.id].infer = [=](const Sizes& s) { return s[heads] / s[kv_heads]; };
  const Axis one = op.constant("one", "entry", 1);

  op.input("q", "Queries", {batch.tokens, heads, head_size}, "q_dtype", fills::coded(attention_fills::query));
  const std::vector<Axis> cache{paged.blocks, paged.page_size, kv_heads, head_size};
  const Operand k_cache = op.input("k_cache", "Keys, those of the new tokens included", cache, "cache_dtype",
                                   fills::coded(attention_fills::key));
  const Operand v_cache = op.input("v_cache", "Values", cache, "cache_dtype", fills::coded(attention_fills::value));
  op[k_cache].permutes = op[v_cache].permutes = true;
  const auto declare_scale = [&](const char* name, const Condition& present) {
    const Operand scale = op.input(name, "Absent: 1", {one}, "f32", attention_fills::scale(present.setting));
    op[scale].forms.emplace_back();
    op[scale].optional = true;
    op[scale].present = present;
  };
  declare_scale("q_scale", {"q_dtype", {"cache_dtype"}});
  declare_scale("k_scale", {"cache_dtype", {"e4m3fn", "e4m3fnuz"}});
  declare_scale("v_scale", {"cache_dtype", {"e4m3fn", "e4m3fnuz"}});
  op.optional(op.input("sinks", "A score for each head that has no value", {heads}, "f32", attention_fills::sink));
  op.output("out", "The weighted values", {batch.tokens, heads, head_size}, "dtype");
  op.optional(op.output("lse", "The log of each softmax's denominator", {heads, batch.tokens}, "f32"));

  op.param({.name = "scale",
            .doc = "Multiplies each score. auto is 1 / sqrt(head_size)",
            .type = ParamType::real,
            .values = {"auto", "auto", "auto", "0.25", "0.1173"},
            .automatic = [=](const Sizes& s) { return 1 / std::sqrt(static_cast<double>(s[head_size])); }});
  op.param({"softcap", "Bounds each score. 0 for none", ParamType::real, {"0", "0", "0", "0", "30", "2.5"}});
  op->work = [=](const Sizes& s) { return s[batch.tokens] * s[paged.keys] / 16 * s[heads] * s[head_size]; };
  op->preset = [](const Model& model, Index tokens) {
    return pinned({{"head_size", model.at("attention_head_size")},
                   {"kv_heads", model.at("kv_heads")},
                   {"ratio", model.at("query_heads") / model.at("kv_heads")},
                   {"page_size", 16},
                   {"lengths", tokens}},
                  {{"cache_dtype", "dtype"},
                   {"q_dtype", "dtype"},
                   {"scale", "auto"},
                   {"causal", "1"},
                   {"window", "0"},
                   {"softcap", "0"},
                   {"sinks", "no"}});
  };
  return op.declared();
}

}  // namespace radiance::ops
