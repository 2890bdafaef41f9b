#pragma once

#include "gdn.hpp"

namespace radiance::ops {

inline Axis declare_places(OpBuilder& op) { return op.constant("places", "place", chunk_tokens); }

/// The axes and operands that the chunk stages and the whole prefill draw on. Each method declares one operand.
struct Chunked {
  OpBuilder& op;
  PackedBatch batch;
  Heads heads;

  Chunked(OpBuilder& builder, bool with_values, bool with_f32);

  Operand keys(const char* name, const char* doc) const;
  Operand values(const char* name, const char* doc) const;
  Operand summed_decay() const;
  Operand beta() const;
  Operand initial_state() const;
  Operand final_state() const;
  std::vector<Axis> per_value() const { return {batch.tokens, heads.value_heads, heads.value_size}; }
  /// The shape of one square matrix per chunk and head.
  std::vector<Axis> squares() const { return {batch.tokens, heads.value_heads, declare_places(op)}; }
  /// The shape of one state per chunk.
  std::vector<Axis> snapshots() const;
};

}  // namespace radiance::ops
