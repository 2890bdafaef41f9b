#include "../../subjects/table.hpp"

namespace radiance::selftest {
namespace {

using enum Kind;

float with_16_bit_partials(const Terms& terms, float start) { return split_in_eight(terms, start, terms.format); }

// Only long sums are split, so short ones are right.
float with_16_bit_partials_if_long(const Terms& terms, float start) {
  return terms.count >= 2048 ? with_16_bit_partials(terms, start) : in_lanes(terms, start);
}

float in_pairs_only(const Terms& terms, float start) { return in_lanes(terms.part(0, terms.count / 2 * 2), start); }

// x is staged in 32 KiB of shared memory, and what does not fit is lost.
float as_far_as_staged(const Terms& terms, float start) { return in_lanes(terms.part(0, 16384), start); }

Matrix read_as_f16(Array array) {
  return mapped(array.load(), [](float value) { return narrowed(value, Format::f16); });
}

void add_gemm(const Table& table) {
  table.fault(precision, "16-bit-partials", {.dot = with_16_bit_partials});
  table.fault(precision, "16-bit-partials-from-k-2048", {.dot = with_16_bit_partials_if_long});
  table.fault(precision, "16-bit-accumulator", {.dot = accumulate_in_16_bits});
  table.fault(precision, "13-bit-fp8-accumulator",
              {.dot = [](const Terms& terms, float start) { return on_tensor_cores(terms, start, 32, 13); }});
  table.fault(precision, "output-truncated", {.rounding = Rounding::toward_zero});
  table.fault(precision, "f16-weights-through-bf16", {.operand = {.name = "weight", .read = read_as_bf16}});
  table.fault(range, "bf16-tokens-through-f16", {.operand = {.name = "x", .read = read_as_f16}});
  table.fault(tail, "odd-last-term-dropped", {.dot = in_pairs_only});
  table.fault(tail, "k-beyond-16384-dropped", {.dot = as_far_as_staged});
  table.fault(tail, "whole-row-tiles-stored", {.operand = {.name = "out", .write = write_whole_row_tiles}});
  table.fault(tail, "weights-read-past-the-end", {.operand = {.name = "weight", .read = read_whole_tiles}});
  table.fault(stride, "x-pitch-from-shape", {.launcher = [](Launch& l) { pitch_from_shape(l, "x"); }});
  table.fault(stride, "weight-pitch-from-shape", {.launcher = [](Launch& l) { pitch_from_shape(l, "weight"); }});
  table.fault(nanmask, "k-tail-times-zero", {.operand = {.name = "x", .read = read_masked_by_multiplying}});
  table.fault(align, "weights-loaded-16-bytes-aligned", {.operand = {.name = "weight", .address = aligned_down<16>}});
  table.fault(offset32, "weight-offset-in-i32-bytes", {.operand = {.name = "weight", .address = bytes_in_i32}});
  table.fault(stream, "default-stream", {.launcher = use_default_stream});
}

Index row_groups_of_four(Index row, Index block, Index blocks) {
  return blocked_scale_offset(row / 128 * 128 + row % 4 * 32 + row % 128 / 4, block, blocks);
}

Index tiles_rounded_down(Index row, Index block, Index blocks) {
  return blocked_scale_offset(row, block, blocks / 4 * 4);
}

void swap_nibbles(Matrix& codes, const Task& /*task*/) {
  for (Index i = 0; i < std::ssize(codes.values); i += 2) std::swap(codes[i], codes[i + 1]);
}

// Shifts the bits into an f32 and rebiases the exponent, which is right for normal codes only.
float without_subnormals(unsigned code) { return (code & 0x78) != 0 ? e4m3_value(code) : e4m3_value(code | 8) / 2; }

void add_gemv(const Table& table) {
  table.fault(scale, "row-swizzle-transposed", {.scale_offset = row_groups_of_four});
  table.fault(scale, "scale-tiles-rounded-down", {.scale_offset = tiles_rounded_down});
  table.fault(scale, "pad-scales-times-zero", {.masks_by_multiplying = true});
  table.fault(scale, "nibbles-swapped-in-a", {.codes = swap_nibbles});
  table.fault(scale, "scale-sign-ignored", {.e4m3 = [](unsigned code) { return e4m3_value(code & 0x7F); }});
  table.fault(range, "subnormal-scales-as-normal", {.e4m3 = without_subnormals});
  table.fault(range, "scales-saturate-at-240",
              {.e4m3 = [](unsigned code) { return std::clamp(e4m3_value(code), -240.0F, 240.0F); }});
  table.fault(contract, "code-6-read-as-5",
              {.e2m1 = [](unsigned code) { return std::clamp(e2m1_value(code), -5.0F, 5.0F); }});
  table.fault(precision, "f16-accumulator", {.dot = accumulate_in_16_bits});
  table.fault(precision, "f16-partials", {.dot = with_16_bit_partials});
  table.fault(stride, "batch-stride-from-shape", {.launcher = [](Launch& l) { pitch_from_shape(l, "sfa"); }});
  table.fault(offset32, "batch-offset-in-u32", {.operand = {.name = "a", .address = elements_in_u32}});
}

}  // namespace

void add_linear_faults(Subjects& subjects) {
  add_gemm({subjects, "skinny_gemm"});
  add_gemv({subjects, "nvfp4_gemv"});
}

}  // namespace radiance::selftest
