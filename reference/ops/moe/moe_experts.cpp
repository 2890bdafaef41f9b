#include <fmt/format.h>

#include <cmath>

#include "../activation/activation.hpp"
#include "../common.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/quantised.hpp"
#include "radiance/reference/routes.hpp"

namespace radiance::ops {
namespace {

struct Experts {
  Operand x, ids, weights, out;
  QuantisedMatrix w13, w2;
  Param activation, activation_group;

  // A kernel may round a scaled weight, and the product, to 16 bits.
  Expression linear(Equations& e, Expression rows, const QuantisedMatrix& matrix, Index expert) const {
    const Format narrow = e.frame.format(x);
    return may_round(product(rows, transpose(may_round(matrix.values(e, expert), narrow))), narrow);
  }

  // The codes of x follow from x. The call does not show the scales of the hidden values, so those may round either
  // way.
  Expression quantised(const Frame& f, Expression rows, Kind rounding) const {
    if (f.word(activation_group) == "none") return rows;
    const Index group =
        f.word(activation_group) == "token" ? rows.extent(1) : static_cast<Index>(f.real(activation_group));
    if (rows.extent(1) % group != 0)
      throw InputError(fmt::format("activation_group is {}, which does not divide a row of {}", group, rows.extent(1)));
    const Format codes = f.format(w13.codes) == Format::e4m3fnuz ? Format::e4m3fnuz : Format::e4m3fn;
    const Expression groups = reshape(rows, {rows.extent(0), -1, group});
    const Expression scale = maximum(shift_of(abs(groups), -1), rows.real(1e-10)) /
                             (largest_finite(codes) / (rounding == Kind::round ? 1 : 2));
    return reshape(convert(rounding, groups / scale, codes) * scale, rows.shape());
  }

  void expect(Equations& e, const Frame& f) const {
    const Format narrow = f.format(x);
    const std::vector<double> chosen = f.input(ids).values();
    std::map<Index, std::vector<double>> pairs_of;
    for (std::size_t pair = 0; pair < chosen.size(); ++pair) {
      if (chosen[pair] >= 0) pairs_of[static_cast<Index>(chosen[pair])].push_back(static_cast<double>(pair));
    }
    const Expression zeros = expand(e[x].real(0), f.input(x).shape);
    if (pairs_of.empty()) return e.expect(out, zeros);
    std::vector<Expression> tokens;
    std::vector<Expression> terms;
    for (const auto& [expert, pairs] : pairs_of) {
      const std::string name = "pairs of " + std::to_string(expert);
      const Tensor& list = e.graph.constants[name] = Tensor::from_values(Format::i64, {std::ssize(pairs), 1}, pairs);
      const Expression own = operand(e.graph, Kind::input, name, list.format, list.shape);
      const Expression choices = own.integer(f.input(ids).shape[1]);
      const Expression token = tokens.emplace_back(own / choices);
      const Expression both = linear(e, quantised(f, gather(e[x], {0}, {token}), Kind::round), w13, expert);
      const Index width = both.extent(1) / 2;
      const Expression gate = may_round(activated(slice(both, 1, 0, width), f.word(activation)), narrow);
      const Expression hidden = may_round(gate * slice(both, 1, width, width), narrow);
      const Expression weight = gather(e[weights], {0, 1}, {token, own - token * choices});
      terms.push_back(may_round(
          linear(e, quantised(f, hidden, Kind::may_round), w2, expert) * e.narrow_if("narrow-weights", weight, narrow),
          narrow));
    }
    e.expect(out, scatter(zeros, 0, concatenate(tokens, 0), concatenate(terms, 0), true,
                          f.uses("narrow-sums") ? narrow : Format::f32));
  }
};

// The hidden values are about as large as the tokens' squares, so these stay near 1.
void fill_tokens(Draw& draw, std::span<double> row) {
  const double size = 4 / std::sqrt(static_cast<double>(row.size()));
  const bool has_outliers = fills::regime(draw) == fills::Regime::hostile;
  for (double& value : row) value = size * draw.random.normal() * (has_outliers && draw.random.chance(0.02) ? 8 : 1);
}

Settings scheme(const char* format, const char* block, const char* scale) {
  return {{"w_dtype", format}, {"w_block", block}, {"w_scale_dtype", scale}};
}

}  // namespace

Op moe_experts() {
  OpBuilder op("moe_experts", "Runs each token through its experts, and adds up what they give.",
               "for each choice, of expert e:  (gate, up) = w13[e] x;  out += weight * w2[e] (activation(gate) * up)\n"
               "a quantised weight is its code times its scale, and a u4x2 code stands for itself less 8");
  declare_dtype(op, false);
  const Axis tokens =
      op.axis({.name = "tokens", .item = "token", .doc = "rows", .max = 4200, .edges = {4, 16, 32, 64, 128}});
  const Axis experts = op.axis({.name = "experts", .item = "expert", .doc = "E", .max = 512, .edges = {4, 8, 16, 256}});
  const Axis k = op.axis({.name = "k", .item = "choice", .doc = "experts per token", .max = 10, .edges = {1, 2, 4, 8}});
  op.at_most(k, experts);
  const auto width = [&](const char* name, const char* doc) {
    return op.axis({.name = name,
                    .item = "channel",
                    .doc = doc,
                    .max = 2048,
                    .edges = {32, 64, 128, 256, 320, 768},
                    .on_edge = 0.6});
  };
  const Axis hidden = width("hidden", "H");
  const Axis inner = width("expert_width", "I");
  const Axis both = op.derived("w13_rows", "row", "2 * expert_width", [=](const Sizes& s) { return 2 * s[inner]; });
  std::vector<Settings> schemes(5, scheme("dtype", "tensor", "f32"));
  schemes.insert(schemes.end(), {scheme("e4m3fn", "tensor", "f32"), scheme("e4m3fn", "128x128", "f32"),
                                 scheme("i8", "row", "f32"), scheme("e2m1x2", "1x32", "e8m0"),
                                 scheme("e2m1x2", "1x16", "e4m3fn"), scheme("u4x2", "1x32", "dtype")});
  declare_schemes(op, schemes);
  Experts moe;
  moe.x = op.input("x", "The tokens", {tokens, hidden}, "dtype", fill_tokens);
  moe.ids = declare_expert_ids(op, tokens, k, experts);
  moe.weights = op.input("weights", "The weight of each choice", {tokens, k}, "f32", fills::within(0.05, 1));
  const auto declare_weights = [&](const std::string& name, const char* doc, Axis rows, Axis columns) {
    const QuantisedMatrix matrix = QuantisedMatrix::declare(
        op, {name, doc, name + "_scale", {experts, rows, columns}, "w_dtype", "w_scale_dtype", "w_block", 0.25, true});
    op[matrix.scale].optional = true;
    op[matrix.scale].present = {"w_dtype", {"e4m3fn", "i8", "e2m1x2", "u4x2"}};
    return matrix;
  };
  moe.w13 = declare_weights("w13", "The gate's rows, then those of up", both, hidden);
  moe.w2 = declare_weights("w2", "The down projection", hidden, inner);
  moe.out = op.output("out", "The weighted sums", {tokens, hidden}, "dtype");
  moe.activation = op.param({"activation", "Of the gate", ParamType::word, {"silu", "silu", "gelu", "gelu_tanh"}});
  moe.activation_group = op.param(
      {.name = "activation_group",
       .doc = "token or 128, if each product's input is quantised to e4m3 by the largest value of such a group",
       .values = {"none"},
       .parse = [](const std::string& text) {
         return canonical_value({"activation_group", "", {}, {"token", "128"}}, text);
       }});
  op.step({"narrow-weights", "the router's weights are rounded to the format of x, as in transformers",
           [=](const Call& call) { return call.input(moe.weights)->format == Format::f32; }});
  op.step({"narrow-sums", "the experts are added in 16 bits, in any order, as in transformers and AITER"});
  op->recipes = {"plain", "narrow-sums", "narrow-sums+narrow-weights"};
  op->work = [=](const Sizes& s) { return s[tokens] * s[k] * (3 * s[hidden] * s[inner] / 16 + s[hidden] + s[both]); };
  op->preset = [](const Model& model, Index length) {
    return pinned({{"tokens", length},
                   {"experts", model.at("experts")},
                   {"k", model.at("experts_per_token")},
                   {"hidden", model.at("hidden")},
                   {"expert_width", model.at("expert_intermediate")}},
                  {{"activation", "silu"}, {"skips", "no"}});
  };
  return op.reference(equations([=](Equations& e, const Frame& f) { moe.expect(e, f); }));
}

}  // namespace radiance::ops
