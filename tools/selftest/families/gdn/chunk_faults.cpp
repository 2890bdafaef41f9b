#include "merging.hpp"

namespace radiance::selftest {
namespace {

using enum Kind;

void lose_one_cell(Matrix& scores, const Task& /*task*/) { scores.clear({32, 1}, {31, 1}); }
void lose_far_block(Matrix& inverse, const Task& /*task*/) { inverse.clear({48, 16}, {0, 16}); }

void clamp_decay(Matrix& sums, const Task& /*task*/) {
  for (float& sum : sums.values) sum = std::max(sum, -160.0F);
}

// Both factors are taken from the chunk's start, so one overflows once the decay passes 88.7.
float factored(float to, float from) { return std::exp(to) * std::exp(-from); }

// A masked load gives the padding a sum of zero. Its decay from a live row then overflows, and meets a zero key.
void zero_padding_sums(Matrix& sums, const Task& task) { sums.clear({task.tokens.count}); }

void skip_empty_sequences(Sequence& sequence, const Task& /*task*/) { sequence.skipped |= sequence.tokens.count == 0; }

void count_chunks_by_position(Sequence& sequence, const Task& /*task*/) {
  sequence.first_chunk = sequence.tokens.begin / 64;
}

// As if the output had been zeroed beforehand.
void write_lower_blocks_only(Array array, const Matrix& values) {
  for (Index i = 0; i < values.rows; ++i) array[i].store(values.block({i, 1}, {0, round_up(i + 1, 16)}));
}

// (I - A)(I + A^2)(I + A^4)... is exact on paper, but its terms grow huge when keys are alike.
Matrix by_squaring(const Matrix& mixing) {
  Matrix power = mixing.scaled(-1);
  Matrix inverse = tabulate(mixing.rows, mixing.rows, [](Index i, Index j) { return i == j ? 1.0F : 0.0F; });
  for (Index reach = 1; reach < mixing.rows; reach *= 2) {
    inverse = product(inverse, power.transposed(), in_lanes, Format::f32, &inverse);
    power = times(power, power);
  }
  return inverse;
}

// Loads 16 rows at a time, and leaves it to the zeros of A to cancel those of other sequences.
Matrix read_row_tiles_unmasked(Array array) {
  const Index rows = array.shape[0];
  Matrix values = array[Span{0, round_up(rows, 16)}].load();
  for (Index i = rows; i < values.rows; ++i) {
    for (Index j = 0; j < values.columns; ++j) values(rows - 1, j) += 0 * values(i, j);
  }
  return values.block({0, rows});
}

void serve_64_chunks(Sequence& sequence, const Task&) {
  sequence.tokens.count = std::min<Index>(sequence.tokens.count, Index{64} * 64);
}

void add_first_stages(Subjects& subjects) {
  const Table cumsum(subjects, "gdn_cumsum");
  cumsum.fault(tail, "chunks-follow-the-batch", {.chunks_follow_the_batch = true});
  cumsum.fault(tail, "whole-row-tiles-stored", {.operand = {.name = "out", .write = write_whole_row_tiles}});
  cumsum.fault(precision, "sums-through-tf32", {.sums = to_tf32});
  cumsum.fault(replay, "lengths-read-on-the-host", {.launcher = [](Launch& l) { bake(l, "cu_seqlens"); }});

  const Table kkt(subjects, "gdn_kkt");
  kkt.fault(nanmask, "upper-triangle-times-zero", {.masks_by_multiplying = true});
  kkt.fault(range, "decay-factored", {.pair_decay = factored});
  kkt.fault(precision, "result-through-16-bits", {.mixing = to_dtype});
  kkt.fault(stride, "beta-takes-the-pitch-of-g", {.launcher = [](Launch& l) { borrow_pitch(l, "beta", "g"); }});

  const Table solve(subjects, "gdn_solve_tril");
  solve.fault(tail, "far-block-lost", {.inverse = lose_far_block});
  solve.fault(uninit, "upper-blocks-unwritten", {.operand = {.name = "out", .write = write_lower_blocks_only}});
  solve.fault(precision, "inverse-by-squaring", {.solver = by_squaring});
  solve.fault(precision, "input-through-bf16", {.operand = {.name = "A", .read = read_as_bf16}});

  const Table wu(subjects, "gdn_wu");
  wu.fault(contract, "key-heads-interleaved", {.key_head = key_heads_interleaved, .operands = to_dtype});
  wu.fault(nanmask, "rows-past-the-chunk-times-zero",
           {.operand = {.name = "v", .read = read_row_tiles_unmasked}, .operands = to_dtype});
  wu.fault(precision, "decay-sums-through-bf16", {.sums = to_bf16, .operands = to_dtype});
}

void add_last_stages(Subjects& subjects) {
  const Table carry(subjects, "gdn_chunk_h");
  carry.fault(precision, "state-carried-in-16-bits", {.operands = to_dtype, .chunk_state = to_dtype});
  carry.fault(range, "decay-clamped", {.sums = clamp_decay, .operands = to_dtype}, Incident::clamped_decay);
  carry.fault(short_sequence, "empty-sequence-has-no-final-state",
              {.sequence = skip_empty_sequences, .operands = to_dtype});
  carry.fault(tail, "snapshots-counted-by-position", {.sequence = count_chunks_by_position, .operands = to_dtype});
  carry.fault(offset32, "snapshot-offset-in-i32",
              {.operand = {.name = "h", .address = elements_in_i32}, .operands = to_dtype});

  const Table read(subjects, "gdn_chunk_o");
  read.fault(tail, "one-mask-cell-lost", {.scores = lose_one_cell});
  read.fault(nanmask, "upper-triangle-times-zero", {.masks_by_multiplying = true, .scores = to_dtype});
  read.fault(
      abi, "scale-fixed",
      {.launcher = [](Launch& l) { set_param(l, "scale", 1 / std::sqrt(l["q"].shape[2])); }, .scores = to_dtype});
  read.fault(precision, "output-through-bf16",
             {.operand = {.name = "out", .write = write_as_bf16}, .scores = to_dtype});
  read.fault(stride, "q-takes-the-pitch-of-k",
             {.launcher = [](Launch& l) { borrow_pitch(l, "q", "k"); }, .scores = to_dtype});
}

template <Hook Slip>
void narrowed_with(Matrix& values, const Task& task) {
  Slip(values, task);
  to_dtype(values, task);
}

void write_truncated(Array array, const Matrix& values) {
  array.rounding = Rounding::toward_zero;
  array.store(values);
}

void forget_between_chunks(Matrix& state, const Task& task) {
  if (task.tokens.end() < task.sequence.tokens.end()) state.clear(all);
}

void add_kkt_solve(const Table& table) {
  table.legal("plain", {});
  table.legal("gfx1201", {.dispatch = merge_in_dtype<>, .dot = on_rdna4, .math = fast_math(), .mixing = to_dtype});
  table.legal("16-bit-rows-of-blocks", {.dispatch = merge_in_dtype<true>});
  table.legal("tf32-rows-of-blocks", {.mixing_keys = to_tf32, .solver = by_merging<Format::f32, true>});

  table.fault(nanmask, "overflow-in-tile-padding",
              {.dispatch = merge_in_dtype<>, .pads_chunks = true, .mixing = to_dtype}, Incident::nan_from_tile_padding);
  table.fault(range, "decay-factored", {.pair_decay = factored});
  table.fault(tail, "one-cell-lost", {.dispatch = merge_in_dtype<>, .mixing = narrowed_with<lose_one_cell>});
  table.fault(tail, "far-block-lost", {.inverse = lose_far_block});
  table.fault(precision, "inverse-by-squaring", {.mixing = to_dtype, .solver = by_squaring});
  table.fault(precision, "decay-sums-through-bf16",
              {.dispatch = merge_in_dtype<>, .sums = to_bf16, .mixing = to_dtype});
  table.fault(contract, "key-heads-interleaved", {.key_head = key_heads_interleaved});
  table.fault(uninit, "upper-blocks-unwritten", {.operand = {.name = "out", .write = write_lower_blocks_only}});
}

// Each fault hides in the rounding noise of a 16-bit pipeline, as a real one would.
auto noisy_faults(const Table& table) {
  return [&table](Kind kind, const char* name, Design design, std::optional<Incident> incident = {}) {
    for (Hook* hook : {&design.mixing_keys, &design.inverse, &design.operands, &design.handed_on, &design.scores}) {
      if (*hook == nullptr) *hook = to_dtype;
    }
    table.fault(kind, name, design, incident);
  };
}

void add_chunk_scan(const Table& table) {
  table.legal("plain", {});
  table.legal("three-stages", narrowing_pipeline({.math = fast_math()}));
  table.legal(
      "gfx1201",
      narrowing_pipeline(
          {.rounding = Rounding::ties_away, .solves_residuals = true, .decays_keys = true, .scales_scores = true}));

  const auto fault = noisy_faults(table);
  fault(abi, "scale-1-percent-off", {.launcher = [](Launch& l) { set_param(l, "scale", l.real("scale") * 1.01); }});
  fault(range, "decay-clamped", {.sums = clamp_decay}, Incident::clamped_decay);
  fault(range, "decay-factored", {.pair_decay = factored});
  fault(tail, "far-block-of-the-inverse-lost", {.inverse = lose_far_block});
  fault(tail, "one-mask-cell-lost", {.scores = narrowed_with<lose_one_cell>});
  fault(tail, "no-carry-between-chunks", {.chunk_state = forget_between_chunks});
  fault(precision, "state-carried-in-bf16", {.chunk_state = to_bf16});
  fault(short_sequence, "empty-sequence-has-no-final-state", {.sequence = skip_empty_sequences});
  fault(stride, "inverse-assumed-dense", {.launcher = [](Launch& l) { assume_dense(l, "A"); }});
}

void add_prefill(const Table& table) {
  const auto fault = noisy_faults(table);
  fault(abi, "scale-1-percent-off", {.launcher = [](Launch& l) { set_param(l, "scale", l.real("scale") * 1.01); }});
  fault(precision, "decay-1-percent-off", {.sums = [](Matrix& sums, const Task&) { sums = sums.scaled(1.01F); }});
  fault(precision, "output-truncated", {.operand = {.name = "out", .write = write_truncated}});
  fault(tail, "only-64-chunks", {.sequence = serve_64_chunks});
  fault(tail, "one-cell-of-the-solve-lost", {.mixing = lose_one_cell});
  fault(tail, "one-mask-cell-lost", {.scores = narrowed_with<lose_one_cell>});
  fault(tail, "far-block-of-the-solve-lost", {.inverse = narrowed_with<lose_far_block>});
  fault(tail, "no-carry-between-chunks", {.chunk_state = forget_between_chunks});
  fault(contract, "initial-state-ignored", {.launcher = [](Launch& l) { l.operands.erase("initial_state"); }});
  fault(nanmask, "overflow-in-tile-padding", {.pads_chunks = true, .sums = zero_padding_sums},
        Incident::nan_from_tile_padding);
  fault(range, "decay-clamped", {.sums = clamp_decay}, Incident::clamped_decay);
  fault(precision, "decay-sums-through-bf16", {.sums = to_bf16});
  fault(precision, "state-carried-in-bf16", {.chunk_state = to_bf16});
  fault(precision, "inverse-by-squaring", {.solver = by_squaring});
  fault(short_sequence, "empty-sequence-has-no-final-state", {.sequence = skip_empty_sequences});
  fault(stride, "initial-state-assumed-dense", {.launcher = [](Launch& l) { assume_dense(l, "initial_state"); }});
}

}  // namespace

void add_chunk_faults(Subjects& subjects) {
  add_first_stages(subjects);
  add_last_stages(subjects);
  add_kkt_solve({subjects, "gdn_kkt_solve"});
  add_chunk_scan({subjects, "gdn_chunk_scan"});
  add_prefill({subjects, "gdn_prefill"});
}

}  // namespace radiance::selftest
