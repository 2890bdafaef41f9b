#include "common.hpp"

namespace radiance::ops {

void declare_dtype(OpBuilder& op, bool with_f32) {
  op.choice({"dtype", "The format of the activations", {"bf16", "bf16", "f16"}});
  if (with_f32) op->choices.back().values.emplace_back("f32");
}

StatefulBatch declare_prefill_batch(OpBuilder& op, Index chunk) {
  StatefulBatch batch{declare_ragged(
      op, {.longest = 4200, .edges = {2, 4, 8, 16, 32, 64, 128, 256, 512, 1024}, .chunk = chunk, .extreme = 33400})};
  batch.slot = declare_slots(op, batch);
  declare_fresh_slots(op, batch);
  batch.window = op.constant("window", "token", 1);
  return batch;
}

StatefulBatch declare_decode_batch(OpBuilder& op, bool slot_table) {
  op.choice({"mode",
             "plain: one token each; varlen: with cu_seqlens; speculative: with num_accepted too",
             {"plain", "varlen", "speculative"}});
  const Condition several{"mode", {"varlen", "speculative"}};
  StatefulBatch batch{declare_ragged(op, {.longest = 8, .edges = {1, 2, 4}, .extreme = 18}, several)};
  batch.slot = declare_slots(op, batch, {.by_token = slot_table ? std::optional(several) : std::nullopt});
  batch.window = declare_speculation(op, batch, {"mode", {"speculative"}});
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

Summation summation(const Frame& frame) {
  if (frame.uses("narrow-accumulator")) return Summation::narrow_accumulator;
  return frame.uses("narrow-partials") ? Summation::narrow_partials : Summation::in_f32;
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
