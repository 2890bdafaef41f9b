#include "gdn.hpp"

#include "fills.hpp"

namespace radiance::ops {

Heads Heads::declare(OpBuilder& op, bool with_values) {
  const auto head_size = [&](const char* name, const char* item, const char* doc) {
    return op.axis({.name = name, .item = item, .doc = doc, .max = 256, .edges = {16, 32, 64, 128}, .on_edge = 0.8});
  };
  Heads heads;
  heads.key_size = head_size("key_size", "key", "K");
  if (with_values) heads.value_size = head_size("value_size", "value", "V");
  heads.key_heads =
      op.axis({.name = "key_heads", .item = "head", .doc = "H", .max = 64, .edges = {1, 2, 3, 4, 16}, .on_edge = 0.7});
  heads.ratio =
      op.axis({.name = "ratio", .doc = "value heads per key head", .max = 8, .edges = {1, 2, 3}, .on_edge = 0.8});
  heads.value_heads = op.derived("value_heads", "head", "key_heads * ratio",
                                 [=](const Sizes& s) { return s[heads.key_heads] * s[heads.ratio]; });
  op->axes[heads.ratio.id].infer = [=](const Sizes& s) { return s[heads.value_heads] / s[heads.key_heads]; };
  return heads;
}

Axis declare_value_heads(OpBuilder& op) {
  return op.axis({.name = "value_heads", .item = "head", .doc = "HV", .max = 512, .edges = {2, 4, 8, 24, 32, 64}});
}

Narrowing head_preset(const Op& op, const Model& model, const Settings& more) {
  std::map<std::string, Index> sizes{{"key_size", model.at("head_size")},
                                     {"value_size", model.at("head_size")},
                                     {"key_heads", model.at("key_heads")},
                                     {"ratio", model.at("value_heads") / model.at("key_heads")},
                                     {"value_heads", model.at("value_heads")}};
  std::erase_if(sizes, [&](const auto& size) {
    const auto axis = op.find_axis(size.first);
    return !axis || !op[*axis].is_free();
  });
  return pinned(sizes, more);
}

PackedBatch declare_chunked_batch(OpBuilder& op) {
  return declare_ragged(
      op, {.longest = 330, .edges = {16, 64, 64, 128, 128, 192}, .chunk = chunk_tokens, .extreme = 33400});
}

void declare_prefill_preset(OpBuilder& op) {
  op->preset = [declared = op.declared()](const Model& model, Index tokens) {
    return head_preset(declared, model, {{"lengths", std::to_string(tokens)}});
  };
}

Param declare_scale(OpBuilder& op, Axis key_size) {
  return op.param({.name = "scale",
                   .doc = "Multiplies q. auto is 1 / sqrt(key_size)",
                   .type = ParamType::real,
                   .values = {"auto", "auto", "auto", "1", "0.3719"},
                   .automatic = [=](const Sizes& s) { return 1 / std::sqrt(static_cast<double>(s[key_size])); }});
}

Param declare_fused_eps(OpBuilder& op) {
  return op.param({.name = "eps",
                   .doc = "Added inside the root of the l2norm",
                   .type = ParamType::real,
                   .values = {"1e-06", "1e-05"},
                   .opt_in = true});
}

Balls reciprocal_norms(const Balls& rows, double eps) { return rsqrt(row_sums_of_squares(rows) + Balls::scalar(eps)); }

Balls inverse_rms(const Balls& rows, double eps) {
  return rsqrt(row_sums_of_squares(rows) * Balls::scalar(1 / static_cast<double>(rows.columns)) + Balls::scalar(eps));
}

Gates Gates::declare(OpBuilder& op, Axis tokens, Axis value_heads) {
  gdn_fills::declare_decay(op);
  op.choice({"dt_bias_dtype", "The format of dt_bias", {"dtype", "f32"}});
  op.step({"narrow-beta", "beta is rounded to the format of b"});
  const Gates gates{
      op.input("a", "Sets the decay", {tokens, value_heads}, "dtype", gdn_fills::decay_projection),
      op.input("b", "Sets the write strength", {tokens, value_heads}, "dtype", gdn_fills::strength_projection),
      op.input("A_log", "The log of each head's decay rate", {value_heads}, "f32", gdn_fills::log_rate),
      op.input("dt_bias", "Added to a", {value_heads}, "dt_bias_dtype", gdn_fills::normal(1))};
  // Some checkpoints interleave the two in one projection.
  op[gates.a].strides = op[gates.b].strides = Strides::any;
  return gates;
}

Settings Gates::preset(const Model& model) {
  const std::string width = pitch(2 * model.at("value_heads"));
  return {{"a.layout", width + ",offset:" + std::to_string(model.at("value_heads"))},
          {"b.layout", width},
          {"dt_bias_dtype", "dtype"}};
}

Balls Gates::g(const Frame& f, Span tokens, Span heads) const {
  return log_decay(f.load(a(tokens, heads)), f.load(A_log(heads)), f.load(dt_bias(heads)));
}

Balls Gates::beta(const Frame& f, Span tokens, Span heads) const {
  return f.narrow_if("narrow-beta", sigmoid(f.load(b(tokens, heads))), f.format(b));
}

}  // namespace radiance::ops
