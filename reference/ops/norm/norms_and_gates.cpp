// The small ops around the delta rule: its gates and its two norms.
#include "../gdn/gdn.hpp"

namespace radiance::ops {
namespace {

struct Rows {
  Axis rows;
  Axis channels;
};

Rows declare_rows(OpBuilder& op, bool per_value_head) {
  declare_dtype(op);
  op->propagates_nan = true;
  op->preset = [=](const Model& model, Index tokens) {
    const Index heads = per_value_head ? model.at("value_heads") : model.at("key_heads");
    return pinned({{"rows", tokens * heads}, {"channels", model.at("head_size")}}, {{"eps", "1e-06"}});
  };
  return {op.axis({.name = "rows",
                   .item = "row",
                   .doc = "tokens times heads",
                   .max = (1 << 23) + (1 << 18),
                   .edges = {4, 16, 32, 128, 1024, 65536}}),
          op.axis({.name = "channels",
                   .item = "channel",
                   .doc = "the head size",
                   .max = 2100,
                   .edges = {32, 64, 128, 128, 128, 256, 1024},
                   .on_edge = 0.6})};
}

Param declare_eps(OpBuilder& op) {
  return op.param({"eps", "Added inside the root", ParamType::real, {"1e-06", "1e-06", "1e-05", "0.0123"}});
}

}  // namespace

Op gdn_gating() {
  OpBuilder op("gdn_gating", "The delta rule's log decay and write strength.",
               "g = -exp(A_log) * softplus(a + dt_bias);  softplus(x) = ln(1 + exp(x))\nbeta = sigmoid(b)");
  declare_dtype(op);
  op.choice({"beta_dtype", "The format of beta", {"f32", "dtype"}});
  const Axis tokens =
      op.axis({.name = "tokens", .item = "token", .doc = "rows", .max = 70000, .edges = {8, 32, 128, 1024, 65536}});
  const Axis heads = declare_value_heads(op);
  const Gates gates = Gates::declare(op, tokens, heads);
  const Operand g = op.output("g", "The log decay", {tokens, heads}, "f32");
  const Operand beta = op.output("beta", "The write strength", {tokens, heads}, "beta_dtype");
  op->recipes = {"plain", "narrow-beta"};
  op->preset = [](const Model& model, Index length) {
    return pinned({{"tokens", length}, {"value_heads", model.at("value_heads")}}, Gates::preset(model));
  };
  return op.reference(equations([=](Equations& e, const Frame& f) {
    e.expect(g, log_decay(e[gates.a], e[gates.A_log], e[gates.dt_bias]));
    e.expect(beta, e.narrow_if("narrow-beta", sigmoid(e[gates.b]), f.format(gates.b)));
  }));
}

Op l2norm() {
  OpBuilder op("l2norm", "Scales each row to unit length.", "out = x / sqrt(sum(x * x) + eps)");
  const Rows axes = declare_rows(op, false);
  const Operand x = op.input("x", "Queries or keys", {axes.rows, axes.channels}, "dtype", fills::activation());
  op[x].strides = Strides::any;
  const Operand out = op.output("out", "The scaled rows", {axes.rows, axes.channels}, "dtype");
  const Param eps = declare_eps(op);
  return op.reference(equations([=](Equations& e, const Frame& f) {
    const Expression rows = e[x];
    e.expect(out, rows * rsqrt(sum(rows * rows) + f.real(eps)));
  }));
}

Op gated_rmsnorm() {
  OpBuilder op("gated_rmsnorm", "RMS norm, then a gate.", "out = x / sqrt(mean(x * x) + eps) * weight * activation(z)");
  const Rows axes = declare_rows(op, true);
  const Operand x = op.input("x", "The delta rule's output", {axes.rows, axes.channels}, "dtype", fills::activation());
  const Operand z = op.input("z", "The gate", {axes.rows, axes.channels}, "dtype", fills::moderate(2));
  op[x].strides = op[z].strides = Strides::any;
  const Operand weight =
      op.input("weight", "Used as it is, not as 1 + weight", {axes.channels}, "dtype", fills::weight());
  const Operand out = op.output("out", "The gated rows", {axes.rows, axes.channels}, "dtype");
  const Param eps = declare_eps(op);
  const Param activation = op.param(
      {.name = "activation", .doc = "Applied to z", .values = {"silu", "sigmoid"}, .synonyms = {{"swish", "silu"}}});
  op.step({"narrow-normalized",
           "the row is rounded to the format of x before the weight is applied, and after it if the weight has that "
           "format too, as in transformers"});
  op->recipes = {"plain", "narrow-normalized"};
  return op.reference(equations([=](Equations& e, const Frame& f) {
    const auto narrow = [&](Expression row) { return e.narrow_if("narrow-normalized", row, f.format(x)); };
    const auto weigh = [&](Expression normalized) {
      const Expression weighted = narrow(normalized) * e[weight];
      return f.format(weight) == f.format(x) ? narrow(weighted) : weighted;
    };
    e.expect(out, gated_norm(e[x], f.real(eps), weigh, e[z], f.word(activation)));
  }));
}

}  // namespace radiance::ops
