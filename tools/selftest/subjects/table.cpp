#include "table.hpp"

#include <fmt/format.h>

#include <bit>

#include "../blocks/blocks.hpp"
#include "op_file.hpp"

namespace radiance::selftest {

Subject& Table::fault(Kind kind, const char* name, const Design& design, std::optional<Incident> incident) const {
  return subjects_.emplace_back(Subject{make_kernel(op_, name, design), kind, incident});
}

Subject& Table::legal(const char* name, const Design& design) const {
  return subjects_.emplace_back(Subject{make_kernel(op_, name, design)});
}

Subjects emulator_subjects() {
  Subjects subjects;
  for (const auto add : {add_conv_faults, add_linear_faults, add_norms_and_gates_faults, add_decode_faults,
                         add_chunk_faults, add_block_subjects, add_serving_shape_faults, add_law_subjects,
                         add_blind_spots, add_schedule_subjects, add_legal_variants})
    add(subjects);
  for (const OpFile& file : op_files()) subjects.insert(subjects.end(), file.subjects.begin(), file.subjects.end());
  return subjects;
}

void to_dtype(Matrix& values, const Task& task) {
  for (float& value : values.values) value = narrowed(value, task.dtype, task.design.rounding);
}

void to_bf16(Matrix& values, const Task& /*task*/) {
  for (float& value : values.values) value = narrowed(value, Format::bf16);
}

void to_tf32(Matrix& values, const Task& /*task*/) {
  for (float& value : values.values) value = std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & ~0x1FFFU);
}

Design narrowing_pipeline(Design design) {
  const Hook narrow = [](Matrix& values, const Task& task) {
    (task.dtype == Format::f32 ? to_tf32 : to_dtype)(values, task);
  };
  design.inverse = design.operands = design.read_out_keys = design.scores = narrow;
  design.handed_on = to_dtype;
  if (design.mixing_keys == nullptr) design.mixing_keys = narrow;
  return design;
}

void assume_dense(Launch& launch, const char* operand) {
  if (launch.find(operand) != nullptr) launch.operands[operand].strides = dense_strides(launch[operand].shape);
}

void pitch_from_shape(Launch& launch, const char* operand) {
  if (launch.find(operand) != nullptr) launch.operands[operand].strides[0] = dense_strides(launch[operand].shape)[0];
}

void borrow_pitch(Launch& launch, const char* operand, const char* from) {
  launch.operands[operand].strides[0] = launch[from].strides[0];
}

void set_param(Launch& launch, const char* param, double value) { launch.params[param] = fmt::format("{}", value); }

void pass_as_bf16(Launch& launch, const char* param) {
  set_param(launch, param, narrowed(static_cast<float>(launch.real(param)), Format::bf16));
}

void bake(Launch& launch, const char* operand) {
  if (launch.find(operand) != nullptr) launch.operands[operand] = launch[operand].clone();
}

void use_default_stream(Launch& launch) { launch.stream = nullptr; }

std::byte* elements_in_i32(std::byte* base, Index offset, Index width) {
  return base + static_cast<std::int32_t>(offset) * width;
}
std::byte* elements_in_u32(std::byte* base, Index offset, Index width) {
  return base + static_cast<std::uint32_t>(offset) * width;
}
std::byte* bytes_in_i32(std::byte* base, Index offset, Index width) {
  return base + static_cast<std::int32_t>(offset * width);
}
std::byte* bytes_in_u32(std::byte* base, Index offset, Index width) {
  return base + static_cast<std::uint32_t>(offset * width);
}

Matrix read_as_bf16(Array array) {
  return mapped(array.load(), [](float value) { return narrowed(value, Format::bf16); });
}

void write_as_bf16(Array array, const Matrix& values) {
  array.store(mapped(values, [](float value) { return narrowed(value, Format::bf16); }));
}

Matrix read_whole_tiles(Array array) {
  const Index columns = std::exchange(array.columns(), round_up(array.columns(), 64));
  return array.load().block(all, {0, columns});
}

Matrix read_masked_by_multiplying(Array array) {
  const Index columns = std::exchange(array.columns(), round_up(array.columns(), 8));
  Matrix values = array.load();
  for (Index i = 0; i < values.rows; ++i) {
    for (Index j = columns; j < values.columns; ++j) values(i, columns - 1) += 0 * values(i, j);
  }
  return values.block(all, {0, columns});
}

void write_whole_vectors_only(Array array, const Matrix& values) {
  array.store(values.block(all, {0, values.columns / 8 * 8}));
}

void write_whole_row_tiles(Array array, const Matrix& values) {
  array.store(values.block({0, round_up(values.rows, 16)}));
}

Index key_heads_interleaved(Index head, Index key_heads, Index /*value_heads*/) { return head % key_heads; }

void skip_slot_zero(Sequence& sequence, const Task& /*task*/) { sequence.skipped |= sequence.slot == 0; }
void never_zero_trailing_rows(Sequence& sequence, const Task& /*task*/) { sequence.zeroed &= !sequence.trailing; }
void zero_trailing_rows_only(Sequence& sequence, const Task& /*task*/) { sequence.zeroed &= sequence.trailing; }
void always_zero_pad_rows(Sequence& sequence, const Task& /*task*/) { sequence.zeroed = true; }

float accumulate_in_16_bits(const Terms& terms, float start) {
  for (Index i = 0; i < terms.count; i += 16) start = narrowed(in_order(terms.part(i, 16), start), terms.format);
  return start;
}

}  // namespace radiance::selftest
