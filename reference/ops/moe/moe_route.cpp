#include <algorithm>

#include "../either.hpp"
#include "../sampling/choices.hpp"

namespace radiance::ops {
namespace {

// As large as the gaps between the leading scores, so that it changes the ranking but does not make it.
void fill_bias(Draw& draw, std::span<double> row) {
  const double size =
      draw.settings.at("scoring") == "sigmoid" ? 0.1 : std::min(0.1, 4 / static_cast<double>(row.size()));
  for (double& value : row) value = size * draw.random.normal();
}

}  // namespace

Op moe_route() {
  OpBuilder op("moe_route", "Chooses each token's experts, and weighs them.",
               "score = softmax(logits), or sigmoid(logits);  ids = the k largest of score + bias, in any order\n"
               "weights = score[ids];  with renormalize, over their sum");
  declare_dtype(op);
  const Axis tokens =
      op.axis({.name = "tokens", .item = "token", .doc = "rows", .max = 70000, .edges = {4, 16, 32, 128, 1024}});
  const Axis experts = op.axis({.name = "experts",
                                .item = "expert",
                                .doc = "E",
                                .max = 1024,
                                .edges = {8, 16, 32, 64, 128, 160, 256, 256, 384, 512},
                                .on_edge = 0.7});
  const Axis k = op.axis({.name = "k",
                          .item = "choice",
                          .doc = "experts per token",
                          .max = 16,
                          .edges = {1, 2, 4, 6, 8, 8, 10},
                          .on_edge = 0.7});
  op.at_most(k, experts);
  const Operand logits = op.input("logits", "The router's projection", {tokens, experts}, "dtype",
                                  fill_logits([=](const Draw& draw) { return draw.sizes[k]; }));
  const Operand bias =
      op.optional(op.input("bias", "Moves the choice, but not the weights", {experts}, "f32", fill_bias));
  const Operand ids = op.output("ids", "The chosen experts, all different", {tokens, k}, "i32");
  op[ids].indexes = experts;
  const Operand weights = op.output("weights", "The weight of each", {tokens, k}, "f32");
  const Param scoring = op.param({"scoring", "Turns logits into scores", ParamType::word, {"softmax", "sigmoid"}});
  const Param renormalize = op.param({.name = "renormalize",
                                      .doc = "Whether each token's weights add up to 1",
                                      .values = {"1", "0"},
                                      .synonyms = {{"true", "1"}, {"false", "0"}}});
  const Param ties = op.param({"ties", "Which of equal experts may be chosen", ParamType::word, {"any", "lowest"}});
  op.step({"narrow-weights", "the weights are rounded to the format of the logits, as in transformers"});
  op.step({"floor-total",
           "1e-20 is added to the sum of the chosen scores, as in transformers, or is its floor, as in vLLM"});
  op->recipes = {"plain", "narrow-weights", "floor-total", "narrow-weights+floor-total"};
  op->has_narrow_first_pass = true;
  op->preset = [](const Model& model, Index length) {
    if (!model.contains("experts")) return Narrowing();
    return pinned({{"tokens", length}, {"experts", model.at("experts")}, {"k", model.at("experts_per_token")}},
                  {{"scoring", "softmax"}, {"renormalize", "1"}, {"bias", "no"}});
  };
  return op.reference(equations([=](Equations& e, const Frame& f) {
    const Expression scores = f.word(scoring) == "softmax" ? softmax(e[logits]) : sigmoid(e[logits]);
    // Scores rise with their logits, so the largest logits are a legal choice.
    const bool is_settled = !f.has(bias) && chose_largest(f, logits, ids);
    const Expression chosen =
        is_settled ? e.given(ids) : selection(f.has(bias) ? scores + e[bias] : scores, e.given(ids), false);
    // Renormalising cancels the other experts. Without them a ball loses the 3 u of each one's addition, and gains less
    // than 2.5 u ln E from the larger mean of the exponents' errors, so it lies within the true one.
    const bool cancels =
        is_settled && f.word(scoring) == "softmax" && f.word(renormalize) == "1" && f[experts] > 2 * f[k] + 32;
    const Expression own = cancels ? softmax(gather(e[logits], {-1}, {chosen})) : gather(scores, {-1}, {chosen});
    // A row with a NaN score has no order to break ties in.
    const auto lowest = [&] {
      const Expression sure = exactly(chosen);
      Expression same = equals_chosen(e[logits], sure);
      if (f.has(bias)) same = minimum(same, equals_chosen(reshape(e[bias], {1, -1}), sure));
      return select(has_nan(exactly(scores)), chosen, lowest_of_equals(same, sure));
    };
    e.expect(ids, f.word(ties) == "lowest" ? lowest() : chosen);
    Expression total = sum(own);
    if (f.uses("floor-total")) total = either(total + 1e-20, maximum(total, total.real(1e-20)));
    e.expect(weights, e.narrow_if("narrow-weights", f.word(renormalize) == "1" ? own / total : own, f.format(logits)));
  }));
}

}  // namespace radiance::ops
