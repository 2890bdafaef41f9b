// The small ops around the delta rule: its gates and its two norms.
#include "../gdn/gdn.hpp"
#include "radiance/reference/elementwise.hpp"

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
                   .max = 70000,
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

// Rows that fit the first-level cache. Their sums count as exact if they have a grain in common.
Index tile_height(Index columns) { return std::max<Index>(1, 1024 / columns); }

// Gives `expect` some rows of `x` and their values: many tiles at once, unless that would lose one's grain.
void for_rows_of(Frame& frame, Operand x, std::vector<Operand> others,
                 const std::function<void(Frame&, Span rows, const Balls& values)>& expect) {
  const Shape& shape = frame.input(x).shape;
  const Index height = tile_height(shape[1]);
  const Index many = round_up(std::max<Index>(1, elementwise_region / shape[1]), height);
  others.push_back(x);
  frame.parallel(ceil_div(shape[0], many), [&](Frame& f, Index task) {
    const Span rows = piece(task, many, shape[0]);
    for (std::size_t i = 0; rows.end() < shape[0] && i < others.size(); ++i)
      f.need_soon({others[i](piece(task + 1, many, shape[0]), all)});
    const Balls values = f.load(x(rows, all));
    bool has_grain = false;
    for (Index i = 0; rows.count > height && i * height < rows.count; ++i)
      has_grain = has_grain || common_grain(values.slice(piece(i, height, rows.count))) != 0;
    if (!has_grain) return expect(f, rows, values);
    for (Index i = 0; i * height < rows.count; ++i)
      expect(f, piece_of(rows, i, height), f.load(x(piece_of(rows, i, height), all)));
  });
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
  return op.reference([=](Frame& frame) {
    const Index height = tile_height(frame[heads]);
    frame.parallel(ceil_div(frame[tokens], height), [&](Frame& f, Index task) {
      const Span rows = piece(task, height, f[tokens]);
      f.expect(g(rows, all), gates.g(f, rows, all));
      f.expect(beta(rows, all), gates.beta(f, rows, all));
    });
  });
}

Op l2norm() {
  OpBuilder op("l2norm", "Scales each row to unit length.", "out = x / sqrt(sum(x * x) + eps)");
  const Rows axes = declare_rows(op, false);
  const Operand x = op.input("x", "Queries or keys", {axes.rows, axes.channels}, "dtype", fills::activation());
  const Operand out = op.output("out", "The scaled rows", {axes.rows, axes.channels}, "dtype");
  const Param eps = declare_eps(op);
  return op.reference([=](Frame& frame) {
    for_rows_of(frame, x, {out}, [&, epsilon = frame.real(eps)](Frame& f, Span rows, const Balls& values) {
      expect_elementwise(f, out(rows, all), std::multiplies(), values, reciprocal_norms(values, epsilon));
    });
  });
}

Op gated_rmsnorm() {
  OpBuilder op("gated_rmsnorm", "RMS norm, then a gate.", "out = x / sqrt(mean(x * x) + eps) * weight * activation(z)");
  const Rows axes = declare_rows(op, true);
  const Operand x = op.input("x", "The delta rule's output", {axes.rows, axes.channels}, "dtype", fills::activation());
  const Operand z = op.input("z", "The gate", {axes.rows, axes.channels}, "dtype", fills::moderate(2));
  const Operand weight =
      op.input("weight", "Used as it is, not as 1 + weight", {axes.channels}, "dtype", fills::weight());
  const Operand out = op.output("out", "The gated rows", {axes.rows, axes.channels}, "dtype");
  const Param eps = declare_eps(op);
  const Param activation = op.param(
      {.name = "activation", .doc = "Applied to z", .values = {"silu", "sigmoid"}, .synonyms = {{"swish", "silu"}}});
  op.step({"narrow-normalized", "the row is rounded to the format of x before and after the weight is applied"});
  return op.reference([=](Frame& frame) {
    const Balls weights = frame.load(weight(all));
    const Balls epsilon = Balls::scalar(frame.real(eps));
    const Balls share = Balls::scalar(1 / static_cast<double>(frame[axes.channels]));
    const bool is_silu = frame.word(activation) == "silu";
    const auto narrow = [&](const auto& row) { return frame.narrow_if("narrow-normalized", row, frame.format(x)); };
    const auto formula = [&](const auto& values, const auto& scales, const auto& factors, const auto& gates) {
      return narrow(narrow(values * scales) * factors) * (is_silu ? silu(gates) : sigmoid(gates));
    };
    for_rows_of(frame, x, {out, z}, [&](Frame& f, Span rows, const Balls& values) {
      expect_elementwise(f, out(rows, all), formula, values, rsqrt(row_sums_of_squares(values) * share + epsilon),
                         shared(weights), f.load(z(rows, all)));
    });
  });
}

}  // namespace radiance::ops
