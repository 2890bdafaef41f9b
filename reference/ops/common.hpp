// Declarations that several ops share.
#pragma once

#include "radiance/core/op_builder.hpp"
#include "radiance/reference/equations.hpp"
#include "radiance/reference/fills.hpp"
#include "radiance/reference/structures.hpp"

namespace radiance::ops {

/// The choice `dtype`: bf16 most often, then f16, then f32 if the op has it.
void declare_dtype(OpBuilder& op, bool with_f32 = true);

/// Without its error.
inline Expression exactly(Expression x) { return elementwise(Kind::midpoint, {x}); }

/// A batch that updates slots of state pools in place.
struct StatefulBatch : PackedBatch {
  Operand slot;
  Axis window;
};

StatefulBatch declare_prefill_batch(OpBuilder& op, Index chunk = 0);
/// A decode step, in the modes plain, varlen and speculative. With `slot_table`, each token may have its own slot.
StatefulBatch declare_decode_batch(OpBuilder& op, bool slot_table);

/// How many tokens of the step before this one were accepted.
inline Index accepted(const Frame& frame, Index sequence) {
  return accepted_tokens(frame.call().capture(), frame.call().batch(), sequence);
}

/// The steps of a long sum that must be asked for.
void declare_accumulation(OpBuilder& op);
Accumulation accumulation(const Frame& frame, Format narrow_format);
Summation summation(const Frame& frame);

/// Up to `size` tokens of one live sequence.
struct Stretch {
  Index sequence;
  Index index;  ///< Within the sequence.
  Span tokens;
};
std::vector<Stretch> stretches(const Frame& frame, Index size);

/// Settings with one value each, for presets.
Narrowing pinned(const std::map<std::string, Index>& numbers, const Settings& words = {});
std::string pitch(Index elements);
/// Eight sequences of one token.
inline const Settings decode_step{{"lengths", "1,1,1,1,1,1,1,1"}};

}  // namespace radiance::ops
