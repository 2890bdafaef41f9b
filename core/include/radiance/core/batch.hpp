#pragma once

#include "radiance/core/capture.hpp"
#include "radiance/core/op.hpp"

namespace radiance {

struct Sequence {
  Span tokens;
  Index first_chunk = 0;
  Index accepted = 1;
  bool has_initial_state = true;
  bool padded = false;  ///< Its slot is the null slot.

  bool live() const { return !padded && tokens.count > 0; }
};

/// The sequences of a call, read from its index operands.
struct Batch {
  std::vector<Sequence> sequences;
  Index chunks = 0;
  Index window = 1;

  /// The sequence that owns a row, if any does.
  std::optional<Index> sequence_of(Index token) const;
  /// Rows of padded sequences, and those after the last sequence.
  std::vector<Span> pad_rows(Index tokens) const;
};

/// Throws an InputError for bad cu_seqlens or num_accepted, and for a slot that is out of range or shared.
Batch read_batch(const Op& op, const Tensors& inputs, Index tokens, Index sequences, Index null_slot);

/// The slot that a sequence's state is read from.
Index source_slot(const Tensor& slots, Index sequence, Index accepted);

}  // namespace radiance
