// The structures that ops can declare. Each builds on a ragged batch.
#pragma once

#include "radiance/core/call.hpp"
#include "radiance/core/op_builder.hpp"

namespace radiance {

class Ragged;

/// How the generator draws sequence lengths.
struct RaggedSpec {
  Index longest = 1;
  std::vector<Index> edges;
  Index chunk = 0;    ///< Tokens per chunk, if the op works in chunks.
  Index extreme = 0;  ///< A length past `longest` that a few cases reach, if there is one.

  Index longest_ever() const { return std::max(longest, extreme); }
  /// The most sequences in a generated batch. Servers decode far more of them at once than they prefill.
  Index most_sequences() const { return chunk > 0 ? 270 : 1050; }
};

struct PackedBatch {
  Axis tokens;
  Axis sequences;
  Ragged* ragged = nullptr;  ///< For the structures that build on it.
};

/// Sequences packed along a token axis, with the operand cu_seqlens. If `packed` names a setting, cu_seqlens is
/// optional, and without it each sequence has one token.
PackedBatch declare_ragged(OpBuilder& op, RaggedSpec spec, const Condition& packed = {});
/// An axis with a position for each chunk of each sequence.
Axis declare_chunks(OpBuilder& op, const PackedBatch& batch);
/// Null if the op has no ragged batch.
const RaggedSpec* ragged_spec(const Op& op);
/// For each sequence, the position of its first chunk on that axis; and last, the size of the axis.
std::vector<Index> first_chunks(const Batch& batch);

struct SlotTable {
  std::string name = "slot";
  /// If set, the table may have a column for each token of a sequence, and generated cases have that when this holds.
  std::optional<Condition> by_token;
};
/// An operand that gives each sequence a slot of a state pool. Brings the parameters null_slot and pad_rows.
Operand declare_slots(OpBuilder& op, const PackedBatch& batch, const SlotTable& table = {});
/// A pool of slots, each of shape `axes`, that the op reads and writes in place.
Operand declare_pool(OpBuilder& op, std::string name, std::string doc, Operand table, std::vector<Axis> axes,
                     std::string format, Fill fill);
/// Follows declare_slots with the operand has_initial_state.
void declare_fresh_slots(OpBuilder& op, const PackedBatch& batch);
/// The slot that a sequence's state is read from.
Index source_slot(const Tensor& table, Index sequence, Index accepted);
/// Whether the sequence's slot holds its history.
bool has_history(const Call& call, Index sequence);

/// The optional operand num_accepted, which generated cases have when `speculates` holds. Gives the axis `window`: the
/// most tokens that a step can roll back over.
Axis declare_speculation(OpBuilder& op, const PackedBatch& batch, const Condition& speculates);
/// 1 without num_accepted.
Index accepted_tokens(const Capture& capture, const Batch& batch, Index sequence);

/// Keys that lie in the pages of a pool. A cache is an input whose first axes are `blocks` and `page_size`.
struct PagedKeys {
  Axis blocks;
  Axis page_size;
  Axis keys;  ///< The most that a sequence has.
  Operand kv_lengths;
  Operand block_table;
  Param causal;
  Param window;
};
/// Query i of a sequence's n sits at position kv_length - n + i. A sequence without keys is padded. Brings pad_rows.
PagedKeys declare_paged_cache(OpBuilder& op, const PackedBatch& batch);

}  // namespace radiance
