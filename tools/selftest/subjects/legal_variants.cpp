// Right kernels. Each op has its plain design too, which shows that a fault fails by its own slip alone.
#include "../families/gdn/merging.hpp"
#include "table.hpp"

namespace radiance::selftest {
namespace {

constexpr Rounding ties_away = Rounding::ties_away;

float by_division(float squares, float count, float eps) { return 1 / std::sqrt(squares * (1 / count) + eps); }

// As flash-linear-attention does, which rescales the sums before it subtracts them.
float in_base_two(float to, float from) { return std::exp2(to * 1.442695041F - from * 1.442695041F); }

// As torch's conv1d, which gives its sum in the format of its operands.
float as_conv1d(const Terms& terms, float start) { return narrowed(in_order(terms, start), terms.format); }

float through_tanh(float x) { return 0.5F * std::tanh(0.5F * x) + 0.5F; }

void add_conv(Subjects& subjects) {
  const Table prefill(subjects, "causal_conv1d_prefill");
  prefill.legal("plain", {});
  prefill.legal("vllm", {.chunk = 8, .math = fast_math(), .conv_dot = with_rounded_products, .casts_to_state = true});
  prefill.legal("transformers", {.conv_dot = as_conv1d});
  prefill.legal("bias-last-and-ties-away", {.chunk = 256, .rounding = ties_away, .conv_dot = in_reverse});

  const Table update(subjects, "causal_conv1d_update");
  update.legal("plain", {});
  update.legal("rounded-products", {.conv_dot = with_rounded_products});
  update.legal("fused-and-fast", {.math = fast_math(), .conv_dot = fused});

  const Table prep(subjects, "gdn_conv_prep");
  prep.legal("plain", {});
  prep.legal("vllm", {.dot = pairwise,
                      .math = fast_math(),
                      .conv_dot = with_rounded_products,
                      .casts_to_state = true,
                      .activated = to_dtype});
  prep.legal("gfx1201", {.rounding = ties_away, .math = fast_math(), .conv_dot = fused, .activated = to_dtype});
}

void add_linear(Subjects& subjects) {
  const Table gemm(subjects, "skinny_gemm");
  gemm.legal("plain", {});
  gemm.legal("in-order-from-the-bias", {.chunk = 16, .dot = in_order, .starts_from_bias = true});
  gemm.legal("split-k-and-ties-away", {.rounding = ties_away, .dot = [](const Terms& terms, float start) {
                                         return split_in_eight(terms, start, Format::f32);
                                       }});
  gemm.legal("truncating-additions", {.dot = truncating});
  gemm.legal("rounded-before-the-bias",
             {.dot = [](const Terms& terms, float start) { return narrowed(in_lanes(terms, start), terms.format); }});
  gemm.legal("hopper", {.dot = on_hopper});
  gemm.legal("ampere-from-the-bias", {.dot = on_ampere, .starts_from_bias = true});
  gemm.legal("rdna4", {.dot = on_rdna4});
  gemm.legal("declared-16-bit-partials",
             {.dot = [](const Terms& terms, float start) { return split_in_eight(terms, start, terms.format); }})
      .kernel.recipe = "narrow-partials";

  const Table gemv(subjects, "nvfp4_gemv");
  gemv.legal("plain", {});
  gemv.legal("block-sums-in-order", {.dot = fused, .scales_block_sums = true});
  gemv.legal("hopper", {.dot = on_hopper});
}

void add_norms_and_gates(Subjects& subjects) {
  const Table gating(subjects, "gdn_gating");
  gating.legal("plain", {});
  gating.legal("sigmoid-through-tanh", {.math = {.sigmoid = through_tanh}});
  gating.legal("fast-with-16-bit-beta", {.math = fast_math(), .beta = to_dtype});

  const Table l2(subjects, "l2norm");
  l2.legal("plain", {});
  l2.legal("in-order-fast-and-ties-away", {.rounding = ties_away, .dot = in_order, .math = fast_math()});

  const Table rms(subjects, "gated_rmsnorm");
  rms.legal("plain", {});
  rms.legal("transformers", {.normalized = to_dtype, .weighted = to_dtype});
  rms.legal("pairwise-and-fast", {.chunk = 4, .dot = pairwise, .math = fast_math()});
  rms.legal("f64-sum-and-division", {.dot = in_f64, .inverse_norm = by_division});
}

void add_decode(Subjects& subjects) {
  const Table decode(subjects, "gdn_decode");
  decode.legal("plain", {});
  decode.legal("vllm-packed", {.dot = pairwise, .math = fast_math(), .beta = to_dtype});
  decode.legal("recall-decayed-afterwards", {.dot = in_order, .recurrence = Recurrence::decay_the_recall});
  decode.legal("output-from-the-old-state", {.recurrence = Recurrence::expand_the_output});

  const Table update(subjects, "gdn_fused_update");
  update.legal("plain", {});
  update.legal("vllm", {.conv_dot = with_rounded_products, .activated = to_dtype, .beta = to_dtype});
  update.legal("transformers", {.conv_dot = as_conv1d, .activated = to_dtype, .beta = to_dtype});
  update.legal("gfx1201", {.rounding = ties_away, .math = fast_math(), .conv_dot = fused, .activated = to_dtype});
}

void add_stages(Subjects& subjects) {
  const Table cumsum(subjects, "gdn_cumsum");
  cumsum.legal("plain", {});
  cumsum.legal("in-order", {.dot = in_order});

  const Table kkt(subjects, "gdn_kkt");
  kkt.legal("plain", {});
  kkt.legal("tf32-in-base-two", {.pair_decay = in_base_two, .mixing_keys = to_tf32});
  kkt.legal("rdna4", {.dot = on_rdna4, .math = fast_math(), .mixing_keys = to_dtype});

  const Table solve(subjects, "gdn_solve_tril");
  solve.legal("plain", {});
  solve.legal("by-blocks", {.solver = by_blocks});
  solve.legal("by-halves", {.solver = by_halves});

  const Table wu(subjects, "gdn_wu");
  wu.legal("plain", {});
  wu.legal("hopper", {.dot = on_hopper, .math = fast_math(), .operands = to_dtype});
  wu.legal("keys-rounded-twice", {.written_keys = to_dtype, .operands = to_dtype});

  const Table carry(subjects, "gdn_chunk_h");
  carry.legal("plain", {});
  carry.legal("hopper", {.dot = on_hopper, .math = fast_math(), .operands = to_dtype});
  carry.legal("decayed-keys-and-ties-away",
              {.rounding = ties_away, .pair_decay = in_base_two, .operands = to_dtype, .decays_keys = true});

  const Table read(subjects, "gdn_chunk_o");
  read.legal("plain", {});
  read.legal("hopper", {.dot = on_hopper, .math = fast_math(), .scores = to_dtype});
  read.legal("scaled-scores-in-base-two", {.pair_decay = in_base_two, .scales_scores = true, .scores = to_dtype});
}

void add_prefill(Subjects& subjects) {
  const Table prefill(subjects, "gdn_prefill");
  prefill.legal("plain", {});
  prefill.legal("token-by-token", {.chunk = 0});
  prefill.legal("declared-token-by-token", {.chunk = 0, .math = fast_math()}).kernel.recipe = "plain";
  prefill.legal("vllm", narrowing_pipeline({.math = fast_math(), .mixing_keys = to_tf32, .solver = by_blocks}));
  prefill.legal("sglang", narrowing_pipeline({.math = fast_math(), .solver = by_merging<Format::f32, true>}))
      .kernel.recipe = "chunked+tf32-merges";
  prefill.legal("gfx1201", narrowing_pipeline({.pads_chunks = true,
                                               .rounding = ties_away,
                                               .pair_decay = in_base_two,
                                               .written_keys = to_dtype,
                                               .decays_keys = true,
                                               .scales_scores = true}));
  prefill.legal("chunks-of-16", narrowing_pipeline({.chunk = 16}));
  prefill.legal("chunks-of-128", narrowing_pipeline({.chunk = 128, .solver = by_blocks}));
  prefill.legal("chunks-of-32", narrowing_pipeline({.chunk = 32, .solver = by_halves}));
  prefill.legal("chunks-of-48", narrowing_pipeline({.chunk = 48}));
  prefill.legal("chunks-of-256", narrowing_pipeline({.chunk = 256}));
}

}  // namespace

void add_legal_variants(Subjects& subjects) {
  for (const auto add : {add_conv, add_linear, add_norms_and_gates, add_decode, add_stages, add_prefill}) add(subjects);
}

}  // namespace radiance::selftest
