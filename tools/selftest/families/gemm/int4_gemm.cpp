#include "../../kernels/scaled_matrix.hpp"
#include "../../subjects/op_file.hpp"

namespace radiance::selftest {
namespace {

struct Knobs {
  Dot dot = in_lanes;
  bool narrows_weights = false;
  bool narrows_zero = false;
  bool narrows_before_bias = false;
  bool scales_group_sums = false;
  // Faults.
  float zero_offset = 0;
  bool swaps_nibbles = false;
  Index least_group = 1;
};

void multiply(const Host& host, const Knobs& knobs) {
  const ScaledMatrix matrix(host, "codes");
  const View x = host["x"], out = host["out"];
  const Index k = matrix.columns();
  const Index group = knobs.scales_group_sums ? ScaledMatrix(host, "codes").block_columns("scale") : k;
  std::vector<std::vector<float>> tokens(x.size(0));
  for (Index i = 0; i < x.size(0); ++i) tokens[i] = x.row({i});
  for (Index j = 0; j < matrix.rows(); ++j) {
    const std::vector<float> codes = matrix.codes(j), scales = matrix.per_column("scale", j, 1);
    const std::vector<float> zeros = matrix.per_column("zero", j, 8 - knobs.zero_offset);
    std::vector<float> weights(k);
    for (Index i = 0; i < k; ++i) {
      const float scale = knobs.scales_group_sums ? 1 : scales[i / knobs.least_group * knobs.least_group];
      const float zero = host.narrowed_if(knobs.narrows_zero, (zeros[i] + knobs.zero_offset) * scale, x.format());
      weights[i] =
          host.narrowed_if(knobs.narrows_weights, codes[knobs.swaps_nibbles ? i ^ 1 : i] * scale - zero, x.format());
    }
    const float bias = host.has("bias") ? host["bias"](j) : 0;
    for (Index i = 0; i < x.size(0); ++i) {
      const Terms terms{tokens[i].data(), weights.data(), k, x.format()};
      float sum = 0;
      for (Index first = 0; first < k; first += group)
        sum += knobs.dot(terms.part(first, group), 0) * (knobs.scales_group_sums ? scales[first] : 1);
      out.set({i, j}, host.narrowed_if(knobs.narrows_before_bias && host.has("bias"), sum, out.format()) + bias);
    }
  }
}

float with_partials(const Terms& terms, float start) { return split_in_eight(terms, start, terms.format); }

}  // namespace

namespace files {

void int4_gemm(OpFile& file) {
  const Variants<Knobs> op(file, multiply);
  op.legal("vllm", {.dot = on_hopper, .narrows_weights = true, .narrows_before_bias = true});
  op.legal("vllm-on-rdna", {.narrows_weights = true, .narrows_zero = true});
  op.legal("gfx1201", {.dot = on_rdna4, .scales_group_sums = true}, {.rounding = Rounding::ties_away});

  op.fault(Kind::contract, "zero-points-stored-less-one", {.zero_offset = 1});
  op.fault(Kind::contract, "zero-points-ignored", {}, {.launcher = [](Launch& l) { l.operands.erase("zero"); }});
  op.fault(Kind::format, "nibbles-swapped", {.swaps_nibbles = true});
  op.fault(Kind::scale, "groups-of-64-at-least", {.least_group = 64});
  op.fault(Kind::precision, "16-bit-partials", {.dot = with_partials});
  op.fault(Kind::rounding, "output-truncated", {}, {.rounding = Rounding::toward_zero});
  op.fault(Kind::stride, "scales-assumed-dense", {}, {.launcher = [](Launch& l) { assume_dense(l, "scale"); }});

  op.step("narrow-partials", {.dot = with_partials}, {.swaps_nibbles = true});
  op.step("narrow-accumulator", {.dot = accumulate_in_16_bits}, {.swaps_nibbles = true}).narrowing = {{"k", {"128"}}};
  op.step("narrow-before-bias", {.narrows_before_bias = true}, {.dot = with_partials}).narrowing = {{"bias", {"yes"}}};
  op.step("narrow-weights", {.narrows_weights = true}, {});
  op.step("narrow-zero", {.narrows_weights = true, .narrows_zero = true}, {.narrows_weights = true}).others =
      "narrow-weights";
}

}  // namespace files
}  // namespace radiance::selftest
