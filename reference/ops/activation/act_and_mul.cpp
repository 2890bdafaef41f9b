#include <fmt/format.h>

#include <numbers>

#include "../quant/rows.hpp"
#include "activation.hpp"
#include "radiance/core/error.hpp"

namespace radiance::ops {

// For a negative gate, 1 + erf and 1 + tanh cancel and leave the function's absolute error. The least accurate tanh in
// use is 1 - 2 / (1 + exp(2 x)), whose quotient near 2 has a sum's and a fast division's errors, 14 u in all.
Expression activated(Expression gate, const std::string& activation) {
  if (activation == "silu") return silu(gate);
  if (activation == "sigmoid") return sigmoid(gate);
  if (activation == "gelu") return gate * 0.5 * (elementwise(Kind::erf, {gate * (1 / std::numbers::sqrt2)}) + 1);
  const Expression inner = (gate + gate * gate * gate * 0.044715) * (std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  return gate * 0.5 * (convert(Kind::may_round, tanh(inner), Format::f32, 14 * 0x1p-24) + 1);
}

namespace {

// Hostile gates reach +-100, where an exp overflows f32.
void fill_gate(Draw& draw, std::span<double> row) {
  fills::moderate(2)(draw, row);
  if (fills::regime(draw) != fills::Regime::hostile || !draw.shared.fork("far").chance(0.5)) return;
  for (double& gate : row) gate = draw.random.chance(0.1) ? draw.random.uniform(-100, 100) : gate;
}

struct Gated {
  TokenRows rows;
  Operand up;
};

Gated declare_gated(OpBuilder& op) {
  op->formula =
      "out = activation(gate) * up;  gelu(x) = x / 2 * (1 + erf(x / sqrt(2)))\n"
      "gelu_tanh(x) = x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))";
  TokenRows rows = declare_token_rows(op);
  op.choice({"gate_per", "What has a gate of its own", {"channel", "channel", "channel", "channel", "token"}});
  const Axis gates = declare_tied_axis(op, rows, {.name = "gates", .item = "channel", .doc = "channels, or 1"},
                                       [=](const Settings& settings, const Sizes& s) {
                                         return settings.at("gate_per") == "token" ? 1 : s[rows.channels];
                                       });
  const Operand gate = op.input("gate", "Goes through the activation", {rows.tokens, gates}, "dtype", fill_gate);
  const Operand up = op.input("up", "The other factor", {rows.tokens, rows.channels}, "dtype", fills::activation());
  const Param activation = op.param({.name = "activation",
                                     .doc = "Applied to gate",
                                     .values = {"silu", "silu", "gelu", "gelu_tanh", "sigmoid"},
                                     .synonyms = {{"swish", "silu"}, {"gelu_pytorch_tanh", "gelu_tanh"}}});
  op.step({"narrow-activation", "activation(gate) is rounded to the format of gate"});
  op->recipes = {"plain", "narrow-activation"};
  op->validate = [=](const Call& call) {
    if (call.sizes()[gates] == 1 || call.sizes()[gates] == call.sizes()[rows.channels]) return;
    throw InputError(
        fmt::format("inconsistent shapes: inputs/gate is {}, but needs one column or those of inputs/up {}",
                    to_string(call.input(gate)->shape), to_string(call.input(up)->shape)));
  };
  op->preset = [](const Model& model, Index length) {
    const std::string halves = pitch(2 * model.at("intermediate"));
    return pinned({{"tokens", length}, {"channels", model.at("intermediate")}},
                  {{"activation", "silu"}, {"gate_per", "channel"}, {"gate.layout", halves}, {"up.layout", halves}});
  };
  rows.value = [=](Equations& e) {
    return e.narrow_if("narrow-activation", activated(e[gate], e.frame.word(activation)), e.frame.format(gate)) * e[up];
  };
  return {rows, up};
}

}  // namespace

Op act_and_mul() {
  OpBuilder op("act_and_mul", "The gate of an MLP, or of attention's output.", "");
  const Gated gated = declare_gated(op);
  return with_output(op, gated.rows);
}

Op act_and_mul_quant() {
  OpBuilder op("act_and_mul_quant", "act_and_mul, then quantize.", "");
  const Gated gated = declare_gated(op);
  return with_quantized_output(op, gated.rows, gated.up);
}

}  // namespace radiance::ops
