// The self-test has one plain f32 kernel per op. A Design fills in its variation points, rightly or wrongly.
#pragma once

#include "arithmetic.hpp"
#include "array.hpp"
#include "radiance/core/kernel.hpp"

namespace radiance::selftest {

struct Task;

/// Changes an intermediate value in place.
using Hook = void (*)(Matrix& values, const Task& task);

/// What a block learns of its sequence from the index operands.
struct Sequence {
  Span tokens{0, 0};
  Index first_chunk = 0;
  Index accepted = 1;
  Index slot = 0;  ///< That its state is read from.
  bool has_history = true;
  bool skipped = false;
  bool zeroed = false;    ///< Whether its output rows are zeroed when it is skipped.
  bool trailing = false;  ///< These are the rows after the last sequence.
};

/// Which rows of (history, new tokens) become which columns of the convolution's state.
struct Roll {
  Index from;
  Index to;
  Index count;
};

/// How one token meets the state.
enum class Recurrence : std::uint8_t {
  decay_first,
  decay_the_recall,    ///< S k is taken before the decay, and decayed afterwards.
  expand_the_output,   ///< out = S q + update (k . q), with S not yet updated.
  recall_before_decay  ///< S k is never decayed, which is wrong.
};

float e2m1_value(unsigned code);
float e4m3_value(unsigned code);
Index blocked_scale_offset(Index row, Index block, Index blocks);

/// The defaults make a right kernel that narrows nothing but its outputs.
struct Design {
  // Around the arithmetic.
  void (*launcher)(Launch& launch) = nullptr;                    ///< Runs on the host, and may change the arguments.
  void (*dispatch)(Design& design, const Task& task) = nullptr;  ///< Gives some blocks another code path.
  Access operand;
  void (*sequence)(Sequence& sequence, const Task& task) = nullptr;
  Index chunk = 64;  ///< Tokens per tile. For gdn_prefill, 0 means token by token.
  bool chunks_follow_the_batch = false;
  bool pads_chunks = false;  ///< gdn_prefill fills a partial chunk up with zeros.
  bool masks_by_multiplying = false;
  Index (*key_head)(Index head, Index key_heads, Index value_heads) = [](Index head, Index keys, Index values) {
    return head / (values / keys);
  };

  // Arithmetic.
  Rounding rounding = Rounding::nearest_even;
  Dot dot = in_lanes;
  Math math;

  // The convolution.
  Dot conv_dot = in_order;
  bool casts_to_state = false;
  Hook window = nullptr;  ///< The inputs of a tile, halo first.
  Hook activated = nullptr;
  void (*roll)(Roll& roll, const Task& task) = nullptr;

  // Linear layers.
  bool starts_from_bias = false;
  float (*e2m1)(unsigned code) = e2m1_value;
  float (*e4m3)(unsigned code) = e4m3_value;
  Index (*scale_offset)(Index row, Index block, Index blocks) = blocked_scale_offset;
  Hook codes = nullptr;  ///< A row of the matrix, unpacked and not yet scaled.
  bool scales_block_sums = false;

  // Gates and norms.
  Hook gate_input = nullptr;  ///< a + dt_bias
  Hook beta = nullptr;
  Hook norm_input = nullptr;
  /// The factor for a row. `count` is 1 for an l2norm.
  float (*inverse_norm)(float squares, float count, float eps) = nullptr;
  Hook normalized = nullptr;
  Hook weighted = nullptr;  ///< The normalised row times its weight.

  // The delta rule, token by token.
  Recurrence recurrence = Recurrence::decay_first;
  Hook token_state = nullptr;
  void (*destination)(std::optional<Index>& slot, const Task& task) = nullptr;  ///< Of the state after a token.

  // The delta rule in chunks, in the order of its stages.
  Hook sums = nullptr;                                  ///< Of the log decay.
  float (*pair_decay)(float to, float from) = nullptr;  ///< exp(to - from)
  Hook mixing_keys = nullptr;                           ///< beta k, on its way into A.
  Hook mixing = nullptr;                                ///< A
  Solver solver = by_substitution;
  Hook inverse = nullptr;
  Hook written_keys = nullptr;    ///< beta k, on its way into w.
  Hook operands = nullptr;        ///< What enters a matrix product: scaled keys and values, h, decayed writes.
  Hook handed_on = nullptr;       ///< w, u and v_new, between the stages of gdn_prefill.
  bool solves_residuals = false;  ///< The inverse meets beta (v - exp(g) S k), so that there is no w or u.
  bool decays_keys = false;
  Hook chunk_state = nullptr;
  Hook read_out_keys = nullptr;  ///< Queries and keys, on their way into the output.
  bool scales_scores = false;
  Hook scores = nullptr;
};

/// The op's kernel, built to `design`, for the emulator.
Kernel make_kernel(const std::string& op, const std::string& name, const Design& design);

}  // namespace radiance::selftest
