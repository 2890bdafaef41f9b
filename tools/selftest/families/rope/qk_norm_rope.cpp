#include "../norm/rmsnorm.hpp"
#include "rope.hpp"

namespace radiance::selftest {
namespace {

struct Knobs {
  NormKnobs norm;
  RopeKnobs rope;
  bool narrows = false;
  // Faults.
  bool shares_q_weight = false;
};

void norm_and_rotate(const Host& host, const Knobs& knobs) {
  const Format format = host["q"].format();
  const std::vector<float> q_weight = host["q_weight"].row();
  const std::vector<float> k_weight = host.has("k") && !knobs.shares_q_weight ? host["k_weight"].row() : q_weight;
  rotate_heads(host, knobs.rope, [&](std::string_view operand, std::vector<float> head) {
    head = rms_normalized(host, std::move(head), operand == "q" ? q_weight : k_weight, format, knobs.norm);
    for (float& value : head) value = host.narrowed_if(knobs.narrows, value, format);
    return head;
  });
  if (!host.has("gate")) return;
  const View gate = host["gate"], gate_out = host["gate_out"];
  for (Index token = 0; token < gate.size(0); ++token) {
    for (Index head = 0; head < gate.size(1); ++head) gate_out.set_row({token, head}, gate.row({token, head}));
  }
}

}  // namespace

namespace files {

void qk_norm_rope(OpFile& file) {
  const Variants<Knobs> op(file, norm_and_rotate);
  op.legal("vllm", {.norm = {.math = fast_math()}, .narrows = true});
  op.legal("transformers", {.rope = {.narrows_table = true, .rounds_products = true}, .narrows = true});

  op.fault(Kind::precision, "offset-added-in-16-bits", {.norm = {.narrows_gain = true}, .narrows = true});
  op.fault(Kind::contract, "k-takes-the-weight-of-q", {.shares_q_weight = true});
  op.fault(Kind::tail, "mean-over-whole-tiles", {.norm = {.mean_tile = 64}});
  op.fault(Kind::stride, "gate-assumed-dense", {}, {.launcher = [](Launch& launch) { assume_dense(launch, "gate"); }});

  StepTrial& computed =
      op.step("computed-frequencies", {.rope = {.computes_frequencies = true}}, {.rope = {.narrows_angles = true}});
  computed.narrowing = computed.admitted.serves = computed.refused.serves = without_table();
  op.step("narrow-table", {.rope = {.narrows_table = true}}, {});
  op.step("round-products", {.rope = {.rounds_products = true}}, {.norm = {.mean_tile = 64}});
  op.step("narrow-normalized", {.norm = {.narrows_normalized = true}}, {});
  op.step("narrow-before-rope", {.narrows = true}, {});
}

}  // namespace files
}  // namespace radiance::selftest
