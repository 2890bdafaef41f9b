// What the tables of faults and variants are written with.
#pragma once

#include <cmath>

#include "../kernels/task.hpp"
#include "radiance/selftest/subject.hpp"

namespace radiance::selftest {

/// Adds the subjects of one op.
class Table {
 public:
  Table(Subjects& subjects, const char* op) : subjects_(subjects), op_(op) {}

  Subject& fault(Kind kind, const char* name, const Design& design, std::optional<Incident> incident = {}) const;
  Subject& legal(const char* name, const Design& design) const;

 private:
  Subjects& subjects_;
  const char* op_;
};

void add_conv_faults(Subjects& subjects);
void add_linear_faults(Subjects& subjects);
void add_norms_and_gates_faults(Subjects& subjects);
void add_decode_faults(Subjects& subjects);
void add_chunk_faults(Subjects& subjects);
void add_legal_variants(Subjects& subjects);
void add_serving_shape_faults(Subjects& subjects);
void add_blind_spots(Subjects& subjects);
void add_law_subjects(Subjects& subjects);
void add_schedule_subjects(Subjects& subjects);

// Roundings of an intermediate. Whether one is legal depends on where it is applied.
void to_dtype(Matrix& values, const Task& task);
void to_bf16(Matrix& values, const Task& task);
void to_tf32(Matrix& values, const Task& task);
/// Everything that enters a matrix product is rounded to the activations' format, or cut to TF32 if that is f32.
Design narrowing_pipeline(Design design);

// Slips of a launcher.
void assume_dense(Launch& launch, const char* operand);
/// The outermost stride becomes the size of what lies within it.
void pitch_from_shape(Launch& launch, const char* operand);
void borrow_pitch(Launch& launch, const char* operand, const char* from);
void set_param(Launch& launch, const char* param, double value);
void pass_as_bf16(Launch& launch, const char* param);
/// Reads an operand on the host, so that a graph keeps what it held at capture.
void bake(Launch& launch, const char* operand);
void use_default_stream(Launch& launch);

// Slips of address arithmetic.
std::byte* elements_in_i32(std::byte* base, Index offset, Index width);
std::byte* elements_in_u32(std::byte* base, Index offset, Index width);
std::byte* bytes_in_i32(std::byte* base, Index offset, Index width);
std::byte* bytes_in_u32(std::byte* base, Index offset, Index width);
/// A vector access that ignores the low bits of its address.
template <std::uintptr_t Bytes>
std::byte* aligned_down(std::byte* base, Index offset, Index width) {
  std::byte* const address = base + offset * width;
  return address - reinterpret_cast<std::uintptr_t>(address) % Bytes;
}

// Slips of loads and stores.
Matrix read_as_bf16(Array array);
void write_as_bf16(Array array, const Matrix& values);
/// Loads whole tiles of 64 columns, and drops what is not needed.
Matrix read_whole_tiles(Array array);
/// Loads whole vectors of 8, multiplies the surplus by zero, and adds it in.
Matrix read_masked_by_multiplying(Array array);
void write_whole_vectors_only(Array array, const Matrix& values);
/// Stores 16 rows at a time, with zeros after the last.
void write_whole_row_tiles(Array array, const Matrix& values);

// Slips that several ops can make.
Index key_heads_interleaved(Index head, Index key_heads, Index value_heads);
void skip_slot_zero(Sequence& sequence, const Task& task);
void never_zero_trailing_rows(Sequence& sequence, const Task& task);
void zero_trailing_rows_only(Sequence& sequence, const Task& task);
void always_zero_pad_rows(Sequence& sequence, const Task& task);
float accumulate_in_16_bits(const Terms& terms, float start);

}  // namespace radiance::selftest
