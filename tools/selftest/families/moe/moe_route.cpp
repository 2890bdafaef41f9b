#include <numeric>

#include "../../subjects/op_file.hpp"

namespace radiance::selftest {
namespace {

struct Knobs {
  Math math;
  bool narrows_weights = false;
  bool prefers_high_ids = false;  ///< Where the call leaves ties open.
  float added_to_total = 0;
  // Faults.
  bool narrows_scores = false;
  bool subtracts_maximum = true;
  bool weighs_with_bias = false;
  bool removes_by_value = false;  ///< A chosen score is set to -inf, so a row of those gives one id again.
  Index expert_tile = 1;          ///< Experts after the last whole tile are never chosen.
};

std::vector<float> scores_of(std::vector<float> row, bool is_softmax, const Knobs& knobs) {
  float top = -HUGE_VALF;
  for (const float logit : row) top = std::fmax(top, logit);
  float total = 0;
  for (float& value : row) {
    value = is_softmax ? knobs.math.exp(value - (knobs.subtracts_maximum ? top : 0)) : knobs.math.sigmoid(value);
    total += value;
  }
  for (float& value : row) value = is_softmax ? value / total : value;
  return row;
}

void route(const Host& host, const Knobs& knobs) {
  const View logits = host["logits"], ids = host["ids"], weights = host["weights"];
  const Index experts = logits.size(1), k = ids.size(1);
  const std::vector<float> bias = host.has("bias") ? host["bias"].row() : std::vector<float>(experts);
  const bool from_the_top = knobs.prefers_high_ids && host.word("ties") == "any";
  for (Index token = 0; token < logits.size(0); ++token) {
    std::vector<float> scores = scores_of(logits.row({token}), host.word("scoring") == "softmax", knobs);
    std::vector<float> keys(experts), chosen(k);
    for (Index e = 0; e < experts; ++e) {
      scores[e] = host.narrowed_if(knobs.narrows_scores, scores[e], logits.format());
      keys[e] = std::isnan(scores[e]) ? -HUGE_VALF : scores[e] + bias[e];
    }
    std::vector<Index> left(std::max(experts / knobs.expert_tile * knobs.expert_tile, k));
    std::iota(left.begin(), left.end(), 0);
    if (from_the_top) std::ranges::reverse(left);
    for (Index choice = 0; choice < k; ++choice) {
      const auto best = std::ranges::max_element(left, {}, [&](Index e) { return keys[e]; });
      ids.set({token, choice}, static_cast<double>(*best));
      chosen[choice] = knobs.weighs_with_bias ? keys[*best] : scores[*best];
      keys[*best] = -HUGE_VALF;
      if (!knobs.removes_by_value) left.erase(best);
    }
    const float total =
        host.word("renormalize") == "1" ? std::accumulate(chosen.begin(), chosen.end(), knobs.added_to_total) : 1;
    for (float& weight : chosen) weight = host.narrowed_if(knobs.narrows_weights, weight / total, logits.format());
    weights.set_row({token}, chosen);
  }
}

}  // namespace

namespace files {

void moe_route(OpFile& file) {
  const Variants<Knobs> op(file, route);
  op.legal("transformers", {.math = fast_math(), .narrows_weights = true, .prefers_high_ids = true});

  op.fault(Kind::precision, "scores-in-16-bits", {.narrows_scores = true});
  op.fault(Kind::range, "softmax-without-maximum", {.subtracts_maximum = false});
  op.fault(Kind::select, "bias-in-weights", {.weighs_with_bias = true});
  op.fault(Kind::select, "nan-row-repeats-an-id", {.removes_by_value = true});
  op.fault(Kind::tail, "experts-in-whole-warps", {.expert_tile = 32});
  op.fault(Kind::contract, "ties-ignored", {.prefers_high_ids = true},
           {.launcher = [](Launch& launch) { launch.params["ties"] = "any"; }});
  op.fault(Kind::stride, "logits-assumed-dense", {}, {.launcher = [](Launch& l) { assume_dense(l, "logits"); }});

  op.step("narrow-weights", {.narrows_weights = true}, {.narrows_weights = true, .narrows_scores = true});
  op.step("floor-total", {.added_to_total = 1e-20F}, {.added_to_total = 1e-6F}).narrowing = {
      {"values", {"hostile"}}, {"scoring", {"sigmoid"}}, {"renormalize", {"1"}}, {"experts", {"1", "8"}}};
}

}  // namespace files
}  // namespace radiance::selftest
