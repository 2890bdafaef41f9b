#include "common.hpp"

namespace radiance::ops {

void declare_dtype(OpBuilder& op, bool with_f32) {
  op.choice({"dtype", "The format of the activations", {"bf16", "bf16", "f16"}});
  if (with_f32) op->choices.back().values.emplace_back("f32");
}

StatefulBatch declare_prefill_batch(OpBuilder& op, Index chunk) {
  StatefulBatch batch{op.packed({.longest = 4200, .edges = {2, 4, 8, 16, 32, 64, 128, 1024}, .chunk = chunk})};
  batch.slot = op.slot_index("slot", {{{batch.sequences}}});
  batch.window = op.constant("window", "token", 1);
  batch.has_initial_state = op.operand({.name = "has_initial_state",
                                        .doc = "Whether the slot holds history. If not, its contents are not read",
                                        .forms = {{{batch.sequences}}},
                                        .format = "bool",
                                        .strides = Strides::dense,
                                        .role = Role::has_initial_state});
  return batch;
}

StatefulBatch declare_decode_batch(OpBuilder& op, bool slot_table) {
  op.choice({"mode",
             "plain: one token each; varlen: with cu_seqlens; speculative: with num_accepted too",
             {"plain", "varlen", "speculative"}});
  const Condition several{"mode", {"varlen", "speculative"}};
  StatefulBatch batch{op.packed({.longest = 8, .edges = {1, 2, 4}, .extreme = 18}, several)};
  batch.window = op.axis(
      {"window", "token", "the most tokens, new or accepted, of a speculative sequence; else 1", AxisKind::window});
  std::vector<Form> forms{{{batch.sequences}}};
  if (slot_table) {
    const Axis drafts = op.axis(
        {"drafts", "draft",
         "a slot for each token of a sequence; where that is the null slot, the state after the token is not kept",
         AxisKind::drafts});
    forms = {{{batch.sequences}, {"mode", {"plain"}}}, {{batch.sequences, drafts}, several}};
  }
  batch.slot = op.slot_index("slot", forms);
  op.operand({.name = "num_accepted",
              .doc = "How many tokens of the previous step were accepted. The state is rolled back to the last of them",
              .forms = {{{batch.sequences}}},
              .format = "i32",
              .strides = Strides::dense,
              .optional = true,
              .present = {"mode", {"speculative"}},
              .role = Role::num_accepted});
  return batch;
}

void declare_accumulation(OpBuilder& op) {
  op.step({"narrow-partials",
           "split-K partial sums are rounded to 16 bits (PyTorch's allow_bf16_reduced_precision_reduction and its f16 "
           "twin, on by default, let cuBLAS do so)"});
  op.step({"narrow-accumulator", "the running sum is kept in 16 bits"});
}

Accumulation accumulation(const Frame& frame, Format narrow_format) {
  Accumulation result{.exact_on_integers = !frame.uses(step::rdna3)};
  if (frame.uses("narrow-partials")) result.partials = narrow_format;
  if (frame.uses("narrow-accumulator")) result.accumulator = narrow_format;
  return result;
}

std::vector<Stretch> stretches(const Frame& frame, Index size) {
  std::vector<Stretch> result;
  for (Index n = 0; n < std::ssize(frame.sequences()); ++n) {
    const Sequence& sequence = frame.sequences()[n];
    for (Index i = 0; sequence.live() && i * size < sequence.tokens.count; ++i) {
      result.push_back({n, i, piece_of(sequence.tokens, i, size)});
    }
  }
  return result;
}

Narrowing pinned(const std::map<std::string, Index>& numbers, const Settings& words) {
  Narrowing result{{"dtype", {"bf16"}}};
  for (const auto& [name, value] : numbers) result[name] = {std::to_string(value)};
  for (const auto& [name, value] : words) result[name] = {value};
  return result;
}

std::string pitch(Index elements) { return "pitch:" + std::to_string(elements); }

}  // namespace radiance::ops
