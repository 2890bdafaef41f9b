#include "../../subjects/table.hpp"

namespace radiance::selftest {
namespace {

using enum Kind;

Index history_of(const Task& task) { return task.size("weight", 1) - 1; }

void halo_one_short(Matrix& window, const Task& task) {
  if (task.chunk > 0) window.clear({0, 1});
}

// Only the last tile saves the state, though a short one does not hold all of it.
void save_from_last_tile(Roll& roll, const Task& task) {
  const Index in_last = (task.tokens.count - 1) % task.design.chunk + 1;
  const Index missing = task.tokens.count > in_last ? std::max<Index>(roll.count - in_last, 0) : 0;
  roll = {roll.from + missing, missing, roll.count - missing};
}

void keep_history_in_place(Roll& roll, const Task& task) {
  const Index history = history_of(task);
  const Index length = task.tokens.count;
  if (length < history) roll = {history, history - length, length};
}

// vLLM's varlen update rolls fewer columns for a sequence that is shorter than the batch's longest.
void roll_by_longest(Roll& roll, const Task& task) {
  if (!task.has("cu_seqlens") || task.has("num_accepted")) return;
  Index longest = 0;
  for (Index n = 0; n < task.size("slot", 0); ++n)
    longest = std::max(longest, task["cu_seqlens"][n + 1].integer() - task["cu_seqlens"][n].integer());
  const Index unrolled = std::min(roll.count, longest - task.tokens.count);
  roll = {roll.from + unrolled, 0, roll.count - unrolled};
}

// Another library's convention: the history is the last columns of a longer state.
void use_last_columns(Launch& launch) {
  const Index history = launch["weight"].shape[1] - 1;
  Tensor& state = launch.operands["conv_state"];
  if (launch.find("num_accepted") == nullptr) state = state.slice(2, state.shape[2] - history, history);
}

void assume_channel_major_state(Launch& launch) {
  Tensor& state = launch.operands["conv_state"];
  state.strides = {state.strides[0], state.shape[2], 1};
}

void run_empty_sequences(Sequence& sequence, const Task& task) {
  sequence.skipped = sequence.trailing || sequence.slot == task.launch.integer("null_slot");
}

void skip_negative_slots_only(Sequence& sequence, const Task& /*task*/) {
  sequence.skipped = sequence.trailing || sequence.slot < 0 || sequence.tokens.count == 0;
}

float add_in_16_bits(const Terms& terms, float start) {
  for (Index i = 0; i < terms.count; ++i) start = narrowed(start + terms[i], terms.format);
  return start;
}

void add_prefill(const Table& table) {
  table.fault(stride, "x-pitch-from-shape", {.launcher = [](Launch& l) { pitch_from_shape(l, "x"); }});
  table.fault(stride, "x-channels-assumed-contiguous", {.launcher = [](Launch& l) { l.operands["x"].strides[1] = 1; }});
  table.fault(stride, "weight-assumed-dense", {.launcher = [](Launch& l) { assume_dense(l, "weight"); }});
  table.fault(tail, "halo-one-short", {.chunk = 128, .window = halo_one_short});
  table.fault(tail, "state-saved-by-the-last-tile", {.roll = save_from_last_tile});
  table.fault(tail, "last-channels-unwritten", {.operand = {.name = "out", .write = write_whole_vectors_only}});
  table.fault(short_sequence, "history-not-shifted", {.roll = keep_history_in_place});
  table.fault(short_sequence, "empty-sequence-clears-its-slot", {.sequence = run_empty_sequences});
  table.fault(slot, "minus-one-not-skipped", {.launcher = [](Launch& l) { l.params["null_slot"] = "0"; }});
  table.fault(nanmask, "dirty-slot-times-zero", {.masks_by_multiplying = true});
  table.fault(offset32, "token-offset-in-i32", {.operand = {.name = "x", .address = elements_in_i32}});
  table.fault(precision, "sum-kept-in-16-bits", {.conv_dot = add_in_16_bits});
  table.fault(contract, "four-taps-at-most",
              {.conv_dot = [](const Terms& terms, float start) { return in_order(terms.part(0, 4), start); }});
  table.fault(contract, "activation-always-silu", {.launcher = [](Launch& l) { l.params["activation"] = "silu"; }});
  table.fault(range, "silu-through-exp-of-x",
              {.math = {.silu = [](float x) { return x * (std::exp(x) / (1 + std::exp(x))); }}});
  table.fault(padrow, "trailing-rows-not-zeroed", {.sequence = never_zero_trailing_rows});
  table.fault(align, "x-loaded-in-aligned-pairs", {.operand = {.name = "x", .address = aligned_down<4>}});
  table.fault(replay, "history-flags-read-on-the-host", {.launcher = [](Launch& l) { bake(l, "has_initial_state"); }});
}

void add_update(const Table& table) {
  table.fault(stride, "slot-stride-from-shape", {.launcher = [](Launch& l) { pitch_from_shape(l, "conv_state"); }},
              Incident::slot_stride_from_shape);
  table.fault(stride, "state-assumed-channel-major", {.launcher = assume_channel_major_state});
  table.fault(stride, "slot-indices-assumed-dense", {.launcher = [](Launch& l) { assume_dense(l, "slot"); }});
  table.fault(slot, "null-slot-written", {.sequence = skip_negative_slots_only});
  table.fault(slot, "slot-zero-always-skipped", {.sequence = skip_slot_zero});
  table.fault(contract, "history-from-the-last-columns", {.launcher = use_last_columns});
  table.fault(contract, "no-rollback", {.sequence = [](Sequence& sequence, const Task&) { sequence.accepted = 1; }});
  table.fault(contract, "x-overwritten",
              {.activated = [](Matrix& y, const Task& task) { task["x"][task.tokens].store(y); }});
  table.fault(short_sequence, "varlen-rolled-by-the-longest", {.roll = roll_by_longest});
  table.fault(padrow, "untouched-rows-zeroed", {.sequence = always_zero_pad_rows});
  table.fault(offset32, "slot-offset-in-u32-bytes", {.operand = {.name = "conv_state", .address = bytes_in_u32}});
  table.fault(replay, "slots-read-on-the-host", {.launcher = [](Launch& l) { bake(l, "slot"); }});
  table.fault(precision, "output-truncated", {.rounding = Rounding::toward_zero});
}

void add_prep(const Table& table) {
  table.fault(tail, "chunks-follow-the-batch", {.chunks_follow_the_batch = true});
  table.fault(tail, "halo-one-short", {.window = halo_one_short, .activated = to_dtype});
  table.fault(stride, "b-takes-the-pitch-of-a", {.launcher = [](Launch& l) { borrow_pitch(l, "b", "a"); }});
  table.fault(precision, "decay-sums-through-bf16", {.activated = to_dtype, .sums = to_bf16});
  table.fault(padrow, "padded-sequences-not-zeroed", {.sequence = zero_trailing_rows_only});
  table.fault(short_sequence, "history-not-shifted", {.activated = to_dtype, .roll = keep_history_in_place});
  table.fault(contract, "eps-of-1e-5", {.activated = to_dtype, .inverse_norm = [](float squares, float, float) {
                                          return accurate::rsqrt(squares + 1e-5F);
                                        }});
}

}  // namespace

void add_conv_faults(Subjects& subjects) {
  add_prefill({subjects, "causal_conv1d_prefill"});
  add_update({subjects, "causal_conv1d_update"});
  add_prep({subjects, "gdn_conv_prep"});
}

}  // namespace radiance::selftest
