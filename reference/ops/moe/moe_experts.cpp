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
  Param activation, activation_group, stage;

  // A kernel may round a scaled weight to 16 bits.
  Expression linear(Equations& e, Expression rows, const QuantisedMatrix& matrix, Index expert) const {
    return product(rows, transpose(may_round(matrix.values(e, expert), e.frame.format(x))));
  }

  // The codes of x follow from x. The call does not show the scales of the hidden values, so those may round either
  // way.
  Expression quantised(const Frame& f, Expression rows, Kind rounding) const {
    if (f.word(activation_group) == "none") return rows;
    const Index group =
        f.word(activation_group) == "token" ? rows.extent(1) : static_cast<Index>(f.real(activation_group));
    if (rows.extent(1) % group != 0)
      throw InputError(fmt::format("activation_group is {}, which does not divide a row of {}", group, rows.extent(1)));
    const Format codes =
        f.format(f.has(w13.codes) ? w13.codes : w2.codes) == Format::e4m3fnuz ? Format::e4m3fnuz : Format::e4m3fn;
    const Expression groups = reshape(rows, {rows.extent(0), -1, group});
    const Expression scale = maximum(shift_of(abs(groups), -1), rows.real(1e-10)) /
                             (largest_finite(codes) / (rounding == Kind::round ? 1 : 2));
    return reshape(convert(rounding, groups / scale, codes) * scale, rows.shape());
  }

  // The rows that one expert gives for its pairs of a token and a choice.
  Expression rows_of(Equations& e, Index expert, Expression pair, Expression token) const {
    const Frame& f = e.frame;
    const Format narrow = f.format(x);
    const auto weighted = [&](Expression rows) {
      const Expression choice = pair - token * pair.integer(f.input(ids).shape[1]);
      return rows * e.narrow_if("narrow-weights", gather(e[weights], {0, 1}, {token, choice}), narrow);
    };
    const auto first = [&](const QuantisedMatrix& matrix, Expression row) {
      const Expression rows = reshape(e[x], {-1, f.input(x).shape.back()});
      return linear(e, quantised(f, gather(rows, {0}, {row}), Kind::round), matrix, expert);
    };
    if (f.word(stage) == "up") return first(w13, token);
    if (f.word(stage) == "down") return weighted(first(w2, pair));
    const Expression both = may_round(first(w13, token), narrow);
    const Index width = both.extent(1) / 2;
    const Expression gate = may_round(activated(slice(both, 1, 0, width), f.word(activation)), narrow);
    const Expression hidden = may_round(gate * slice(both, 1, width, width), narrow);
    return may_round(weighted(may_round(linear(e, quantised(f, hidden, Kind::may_round), w2, expert), narrow)), narrow);
  }

  void expect(Equations& e, const Frame& f) const {
    const std::vector<double> chosen = local_experts(f.call().capture());
    const Shape& shape = f.call().output(out)->shape;
    // A scatter needs all of its rows, so a focus would spare no expert.
    const Span tokens = f.variation().focus ? Span{f.variation().focus->index[0], 1} : Span{0, shape[0]};
    const Index k = f.input(ids).shape[1];
    std::map<Index, std::vector<double>> pairs_of;
    for (Index pair = tokens.begin * k; pair < tokens.end() * k; ++pair) {
      if (chosen[pair] >= 0) pairs_of[static_cast<Index>(chosen[pair])].push_back(static_cast<double>(pair));
    }
    const bool adds = f.word(stage) == "all";
    Expression result = adds ? expand(e[x].real(0), shape) : reshape(e.given(out), {-1, shape.back()});
    std::vector<Expression> places;
    std::vector<Expression> rows;
    for (const auto& [expert, pairs] : pairs_of) {
      const std::string name = "pairs of " + std::to_string(expert);
      const Tensor& list = e.graph.constants[name] = Tensor::from_values(Format::i64, {std::ssize(pairs), 1}, pairs);
      const Expression pair = operand(e.graph, Kind::input, name, list.format, list.shape);
      const Expression token = pair / pair.integer(k);
      places.push_back(adds ? token : pair);
      rows.push_back(rows_of(e, expert, pair, token));
    }
    if (!rows.empty()) {
      result = scatter(result, 0, concatenate(places, 0), concatenate(rows, 0), adds,
                       adds && f.uses("narrow-sums") ? f.format(x) : Format::f32);
    }
    e.expect(out, slice(adds ? result : reshape(result, shape), 0, tokens.begin, tokens.count), {tokens.begin});
  }

  void validate(const Call& call) const {
    const std::string word = call.param_or("stage", "");
    for (const auto& [operand, spared_by] : {std::pair{weights, "up"}, {w13.codes, "down"}, {w2.codes, "up"}}) {
      if (word != spared_by && call.input(operand) == nullptr)
        throw InputError(fmt::format("the operand inputs/{} is missing", call.op()[operand].name));
    }
  }
};

// The hidden values are about as large as the tokens' squares, so these stay near 1.
void fill_tokens(Draw& draw, std::span<double> row) {
  const double size = 4 / std::sqrt(static_cast<double>(row.size()));
  const bool has_outliers = fills::regime(draw) == fills::Regime::hostile;
  for (double& value : row) value = size * draw.random.normal() * (has_outliers && draw.random.chance(0.02) ? 8 : 1);
}

// A router that does not renormalise may give a token only small weights.
void fill_weights(Draw& draw, std::span<double> row) {
  const bool is_small = draw.index[0] > 0 && draw.random.chance(0.25);
  fills::within(is_small ? 0x1p-10 : 0.05, is_small ? 0x1p-7 : 1)(draw, row);
}

Settings scheme(const char* format, const char* block, const char* scale) {
  return {{"w_dtype", format}, {"w_block", block}, {"w_scale_dtype", scale}};
}

}  // namespace

Op moe_experts() {
  OpBuilder op("moe_experts", "Runs each token through its experts, and adds up what they give.",
               "for each choice, of expert e:  (gate, up) = w13[e] x;  out += weight * w2[e] (activation(gate) * up)\n"
               "stage up:  out[token, choice] = w13[e] x[token];  stage down:  out[token, choice] = weight * w2[e] "
               "x[token, choice]\n"
               "a quantised weight is its code times its scale, and a u4x2 code stands for itself less 8");
  declare_dtype(op, false);
  const Axis tokens =
      op.axis({.name = "tokens", .item = "token", .doc = "rows", .max = 4200, .edges = {4, 16, 32, 64, 128}});
  const Axis experts = op.axis({.name = "experts", .item = "expert", .doc = "E", .max = 512, .edges = {4, 8, 16, 256}});
  const Axis k = op.axis({.name = "k", .item = "choice", .doc = "experts per token", .max = 10, .edges = {1, 2, 4, 8}});
  const auto width = [&](const char* name, const char* doc) {
    return op.axis({.name = name,
                    .item = "channel",
                    .doc = doc,
                    .max = 8192,
                    .edges = {32, 64, 128, 256, 320, 768},
                    .on_edge = 0.6});
  };
  const Axis hidden = width("hidden", "H");
  const Axis inner = width("expert_width", "I");
  const Axis both = op.derived("w13_rows", "row", "2 * expert_width", [=](const Sizes& s) { return 2 * s[inner]; });
  op->axes[inner.id].infer = [=](const Sizes& s) { return s[both] / 2; };
  std::vector<Settings> schemes(5, scheme("dtype", "tensor", "f32"));
  schemes.insert(schemes.end(), {scheme("e4m3fn", "tensor", "f32"), scheme("e4m3fn", "128x128", "f32"),
                                 scheme("i8", "row", "f32"), scheme("e2m1x2", "1x32", "e8m0"),
                                 scheme("e2m1x2", "1x16", "e4m3fn"), scheme("u4x2", "1x32", "dtype")});
  declare_schemes(op, schemes);
  Experts moe;
  moe.x = op.input("x", "The tokens", {tokens, hidden}, "dtype", fill_tokens);
  moe.ids = declare_expert_ids(op, tokens, k, experts);
  moe.weights = op.input("weights", "The weight of each choice", {tokens, k}, "f32", fill_weights);
  const auto declare_weights = [&](const std::string& name, const char* doc, Axis rows, Axis columns) {
    const QuantisedMatrix matrix = QuantisedMatrix::declare(
        op, {name, doc, name + "_scale", {experts, rows, columns}, "w_dtype", "w_scale_dtype", "w_block", 0.25, true});
    op[matrix.codes].optional = op[matrix.scale].optional = true;
    op[matrix.scale].present = {"w_dtype", {"e4m3fn", "i8", "e2m1x2", "u4x2"}};
    return matrix;
  };
  moe.w13 = declare_weights("w13", "The gate's rows, then those of up", both, hidden);
  moe.w2 = declare_weights("w2", "The down projection", hidden, inner);
  moe.out = op.output("out", "The weighted sums", {tokens, hidden}, "dtype");
  moe.stage =
      op.param({.name = "stage",
                .doc = "One product alone needs only its own operands, and may leave anything for a choice of -1",
                .values = {"all", "up", "down"},
                .opt_in = true});
  op[moe.weights].optional = true;
  op[moe.x].forms = {{{tokens, hidden}, {"stage", {"all", "up"}}}, {{tokens, k, inner}, {"stage", {"down"}}}};
  op[moe.out].forms = {{{tokens, hidden}, {"stage", {"all"}}},
                       {{tokens, k, both}, {"stage", {"up"}}},
                       {{tokens, k, hidden}, {"stage", {"down"}}}};
  moe.activation = op.param({"activation", "Of the gate", ParamType::word, {"silu", "silu", "gelu", "gelu_tanh"}});
  moe.activation_group = op.param(
      {.name = "activation_group",
       .doc = "token or 128, if each product's input is quantised to e4m3 by the largest value of such a group",
       .values = {"none"},
       .parse = [](const std::string& text) {
         return canonical_value({"activation_group", "", {}, {"token", "128"}}, text);
       }});
  op.step({"narrow-weights", "the router's weights are rounded to the format of x, as in transformers",
           [=](const Call& call) {
             return call.input(moe.weights) != nullptr && call.input(moe.weights)->format == Format::f32;
           }});
  op.step({"narrow-sums", "the experts are added in 16 bits, in any order, as in transformers and AITER"});
  op->validate = [=](const Call& call) { moe.validate(call); };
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
