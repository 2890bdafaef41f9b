#include "act_and_mul.hpp"

namespace radiance::selftest {
namespace {

float activated(float x, std::string_view activation, const GateKnobs& knobs) {
  if (activation == "gelu") return 0.5F * x * (1 + std::erf(x * 0.70710678F));
  if (activation == "gelu_tanh") {
    const float inner = 0.79788456F * (x + 0.044715F * x * x * x);
    return 0.5F * x * (1 + (knobs.takes_tanh_from_exp ? 1 - 2 / (1 + knobs.math.exp(2 * inner)) : std::tanh(inner)));
  }
  const float sigmoid = knobs.overflows ? std::exp(x) / (1 + std::exp(x)) : knobs.math.sigmoid(x);
  return activation == "sigmoid" ? sigmoid : x * (knobs.narrows_sigmoid ? narrowed(sigmoid, Format::bf16) : sigmoid);
}

}  // namespace

Rows gated_rows(const Host& host, const GateKnobs& knobs) {
  const View gate = host["gate"], up = host["up"];
  const std::string& activation = host.word("activation");
  Rows rows;
  for (Index token = 0; token < up.size(0); ++token) {
    std::vector<float>& row = rows.emplace_back(up.row({token}));
    row.resize(up.size(1) / knobs.tile * knobs.tile);
    for (Index i = 0; i < std::ssize(row); ++i) {
      const float factor = activated(gate(token, gate.size(1) == 1 ? 0 : i), activation, knobs);
      row[i] *= host.narrowed_if(knobs.narrows_activation, factor, gate.format());
    }
  }
  return rows;
}

namespace files {

void act_and_mul(OpFile& file) {
  const Variants<GateKnobs> op(
      file, [](const Host& host, const GateKnobs& knobs) { write_rows(host["out"], gated_rows(host, knobs)); });
  op.legal("transformers", {.narrows_activation = true});
  op.legal("fast", {.math = fast_math(), .takes_tanh_from_exp = true}, {.rounding = Rounding::ties_away});

  op.fault(Kind::range, "sigmoid-overflows", {.overflows = true});
  op.fault(Kind::precision, "sigmoid-through-bf16", {.narrows_sigmoid = true});
  op.fault(Kind::rounding, "output-truncated", {}, {.rounding = Rounding::toward_zero});
  op.fault(Kind::tail, "whole-vectors-only", {.tile = 8});
  op.fault(Kind::contract, "erf-for-tanh", {}, {.launcher = [](Launch& launch) {
             if (launch.word("activation") == "gelu_tanh") launch.params["activation"] = "gelu";
           }});
  op.fault(Kind::stride, "up-assumed-dense", {}, {.launcher = [](Launch& launch) { assume_dense(launch, "up"); }});
  op.fault(Kind::offset32, "offsets-in-i32", {}, {.address = elements_in_i32});

  op.step("narrow-activation", {.narrows_activation = true}, {.narrows_activation = true, .narrows_sigmoid = true});
}

}  // namespace files
}  // namespace radiance::selftest
