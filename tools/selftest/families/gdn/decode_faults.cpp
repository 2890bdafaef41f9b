#include "../../subjects/table.hpp"

namespace radiance::selftest {
namespace {

using enum Kind;

void resume_from_first_draft(Sequence& sequence, const Task& task) {
  if (!sequence.skipped && task["slot"].rank == 2) sequence.slot = task["slot"][task.block][0].integer();
}

void store_to_null_slot_too(std::optional<Index>& slot, const Task& task) {
  if (!slot && task["slot"].rank == 2) slot = task.launch.integer("null_slot");
}

// A do-while loop, which takes a token before it looks at the length.
void take_one_token_at_least(Sequence& sequence, const Task& task) {
  if (sequence.trailing || sequence.tokens.count > 0) return;
  sequence.tokens.count = 1;
  sequence.skipped = sequence.slot == task.launch.integer("null_slot");
}

// The last sequence ends where the buffer does, not where cu_seqlens says.
void run_on_into_pad_rows(Sequence& sequence, const Task& task) {
  if (task.block + 1 == task.size("slot", 0)) sequence.tokens.count = task.size("out", 0) - sequence.tokens.begin;
}

// As if the grid had a fixed size.
void serve_256_sequences(Sequence& sequence, const Task& task) { sequence.skipped |= task.block >= 256; }

void keep_accepted_in_4_bits(Sequence& sequence, const Task& task) {
  if (!sequence.skipped && sequence.accepted > 16)
    sequence.slot = task["slot"][task.block][(sequence.accepted - 1) % 16].integer();
}

// Older layers stored values fastest, which the shape of a square state does not betray.
void transpose_square_states(Launch& launch) {
  Tensor& state = launch.operands["state"];
  if (state.shape[2] == state.shape[3]) std::swap(state.strides[2], state.strides[3]);
}

void head_stride_from_shape(Launch& launch) {
  Tensor& state = launch.operands["state"];
  state.strides[1] = state.shape[2] * state.shape[3];
}

void add_decode(const Table& table) {
  table.fault(precision, "state-through-bf16", {.token_state = to_bf16});
  table.fault(precision, "decay-through-f16",
              {.math = {.exp = [](float x) { return narrowed(std::exp(x), Format::f16); }}});
  table.fault(contract, "recall-before-decay", {.recurrence = Recurrence::recall_before_decay});
  table.fault(contract, "key-heads-interleaved", {.key_head = key_heads_interleaved});
  table.fault(contract, "always-normalises", {.launcher = [](Launch& l) { l.params["l2norm"] = "1"; }});
  table.fault(contract, "no-eps",
              {.inverse_norm = [](float squares, float, float) { return accurate::rsqrt(squares); }});
  table.fault(contract, "square-state-transposed", {.launcher = transpose_square_states});
  table.fault(abi, "scale-passed-as-bf16", {.launcher = [](Launch& l) { pass_as_bf16(l, "scale"); }});
  table.fault(stride, "slot-stride-from-shape", {.launcher = [](Launch& l) { pitch_from_shape(l, "state"); }},
              Incident::slot_stride_from_shape);
  table.fault(stride, "head-stride-from-shape", {.launcher = head_stride_from_shape});
  table.fault(slot, "resumes-from-the-first-draft", {.sequence = resume_from_first_draft});
  table.fault(slot, "unkept-draft-stored-to-the-null-slot", {.destination = store_to_null_slot_too});
  table.fault(slot, "accepted-count-in-4-bits", {.sequence = keep_accepted_in_4_bits});
  table.fault(tail, "only-256-sequences", {.sequence = serve_256_sequences});
  table.fault(short_sequence, "empty-sequence-takes-a-token", {.sequence = take_one_token_at_least});
  table.fault(padrow, "last-sequence-runs-into-pad-rows", {.sequence = run_on_into_pad_rows});
  table.fault(offset32, "slot-offset-in-i32", {.operand = {.name = "state", .address = elements_in_i32}});
  table.fault(replay, "lengths-read-on-the-host", {.launcher = [](Launch& l) { bake(l, "cu_seqlens"); }});
}

void add_gated_norm(const Table& table) {
  const Narrowing serves{{"z", {"yes"}},
                         {"eps", {"1e-06", "1e-05"}},
                         {"norm_eps", {"1e-06", "1e-05"}},
                         {"norm_activation", {"silu", "sigmoid"}}};
  const auto fault = [&](Kind kind, const char* name, const Design& design) {
    table.fault(kind, name, design).kernel.serves = serves;
  };
  fault(precision, "norm-of-the-rounded-output", {.norm_input = to_dtype});
  fault(contract, "norm-gate-always-silu", {.launcher = [](Launch& l) { l.params["norm_activation"] = "silu"; }});
  fault(contract, "one-eps-for-both-norms", {.launcher = [](Launch& l) { l.params["norm_eps"] = l.word("eps"); }});
  fault(stride, "z-takes-the-pitch-of-out", {.launcher = [](Launch& l) { borrow_pitch(l, "z", "out"); }});
  table.legal("gated-norm", {.rounding = Rounding::ties_away, .dot = pairwise, .math = fast_math()}).kernel.serves =
      serves;
}

void share_slot_indices(Launch& launch) {
  const Tensor& slots = launch["slot"];
  launch.operands["conv_slot"] = slots.rank() == 2 ? slots.select(1, 0) : slots;
}

void keep_history_only(Roll& roll, const Task& task) { roll = {task.tokens.count, 0, task.size("weight", 1) - 1}; }

void add_fused(const Table& table) {
  table.fault(slot, "conv-takes-the-state-slot", {.launcher = share_slot_indices, .activated = to_dtype});
  table.fault(slot, "slot-zero-always-skipped", {.sequence = skip_slot_zero, .activated = to_dtype});
  table.fault(contract, "drafts-not-kept-for-rollback", {.activated = to_dtype, .roll = keep_history_only});
  table.fault(padrow, "padded-sequences-not-zeroed", {.sequence = zero_trailing_rows_only, .activated = to_dtype});
  table.fault(precision, "state-stored-through-bf16",
              {.operand = {.name = "state", .write = write_as_bf16}, .activated = to_dtype});
  table.fault(abi, "scale-1-percent-off",
              {.launcher = [](Launch& l) { set_param(l, "scale", l.real("scale") * 1.01); }, .activated = to_dtype});
  table.fault(replay, "accepted-counts-read-on-the-host",
              {.launcher = [](Launch& l) { bake(l, "num_accepted"); }, .activated = to_dtype});
  table.fault(stream, "default-stream", {.launcher = use_default_stream, .activated = to_dtype});
}

}  // namespace

void add_decode_faults(Subjects& subjects) {
  add_decode({subjects, "gdn_decode"});
  add_gated_norm({subjects, "gdn_decode"});
  add_fused({subjects, "gdn_fused_update"});
}

}  // namespace radiance::selftest
