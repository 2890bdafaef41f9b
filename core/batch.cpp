#include "radiance/core/batch.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "radiance/core/error.hpp"

namespace radiance {
namespace {

// Clamped, so that a huge i64 stays out of range instead of overflowing.
Index integer_at(const Tensor& tensor, const Shape& index) {
  return static_cast<Index>(std::clamp(tensor.value(index), -0x1p62, 0x1p62));
}

const Tensor* find_role(const Op& op, const Tensors& inputs, Role role) {
  const auto operand = op.find_operand(role);
  const auto found = operand ? inputs.find(op[*operand].name) : inputs.end();
  return found == inputs.end() ? nullptr : &found->second;
}

std::vector<Sequence> read_spans(const Tensor* cu_seqlens, Index tokens, Index count) {
  const auto boundary = [&](Index n) { return cu_seqlens != nullptr ? integer_at(*cu_seqlens, {n}) : n; };
  if (boundary(0) != 0) throw InputError(fmt::format("cu_seqlens starts at {}, not at 0", boundary(0)));
  std::vector<Sequence> sequences(count);
  for (Index n = 0; n < count; ++n) {
    if (boundary(n + 1) < boundary(n)) {
      throw InputError(
          fmt::format("cu_seqlens decreases from {} to {} at entry {}", boundary(n), boundary(n + 1), n + 1));
    }
    sequences[n].tokens = {boundary(n), boundary(n + 1) - boundary(n)};
  }
  if (boundary(count) > tokens) {
    throw InputError(cu_seqlens != nullptr
                         ? fmt::format("cu_seqlens ends at {}, but there are only {} rows", boundary(count), tokens)
                         : fmt::format("without cu_seqlens, {} sequences need as many rows, not {}", count, tokens));
  }
  return sequences;
}

// The slots that a sequence reads or writes; its source comes first.
std::vector<Index> used_slots(const std::string& name, const Tensor& slots, Index n, const Sequence& sequence) {
  if (slots.rank() == 1) return {integer_at(slots, {n})};
  if (std::max(sequence.tokens.count, sequence.accepted) > slots.shape[1]) {
    throw InputError(fmt::format("{} has {} columns, but sequence {} has {} tokens and num_accepted {}", name,
                                 slots.shape[1], n, sequence.tokens.count, sequence.accepted));
  }
  std::vector<Index> used{source_slot(slots, n, sequence.accepted)};
  for (Index token = 0; token < sequence.tokens.count; ++token) used.push_back(integer_at(slots, {n, token}));
  return used;
}

// Checks one pool's slots, and says which sequences are padded.
std::vector<bool> check_slots(const std::string& name, const Tensor& slots, const std::string& pool, Index pool_size,
                              const std::vector<Sequence>& sequences, Index null_slot) {
  std::vector<bool> padded;
  std::map<Index, Index> owners;
  for (Index n = 0; n < std::ssize(sequences); ++n) {
    const std::vector<Index> used = used_slots(name, slots, n, sequences[n]);
    padded.push_back(used.front() == null_slot);
    if (padded.back()) continue;
    for (const Index slot : used) {
      if (slot == null_slot) continue;
      if (slot < 0 || slot >= pool_size) {
        throw InputError(fmt::format("{} of sequence {} is {}, out of range: {} has {} slots and null_slot is {}", name,
                                     n, slot, pool, pool_size, null_slot));
      }
      if (sequences[n].tokens.count == 0) continue;
      if (const Index owner = owners.emplace(slot, n).first->second; owner != n) {
        throw InputError(fmt::format("{} {} is shared by the live sequences {} and {}", name, slot, owner, n));
      }
    }
  }
  return padded;
}

void mark_padded(const Op& op, const Tensors& inputs, Index null_slot, std::vector<Sequence>& sequences) {
  const std::string* earlier = nullptr;
  for (const OperandSpec& pool : op.operands) {
    if (!pool.is_pool()) continue;
    const std::string& name = op[pool.slots].name;
    const auto padded =
        check_slots(name, inputs.at(name), pool.name, inputs.at(pool.name).shape[0], sequences, null_slot);
    for (std::size_t n = 0; n < sequences.size(); ++n) {
      if (earlier != nullptr && sequences[n].tokens.count > 0 && sequences[n].padded != padded[n]) {
        throw InputError(fmt::format("{} and {} disagree on whether sequence {} is padded", *earlier, name, n));
      }
      sequences[n].padded = padded[n];
    }
    earlier = &name;
  }
}

}  // namespace

std::optional<Index> Batch::sequence_of(Index token) const {
  const auto found = std::ranges::upper_bound(sequences, token, {}, [](const Sequence& s) { return s.tokens.end(); });
  return found == sequences.end() ? std::nullopt : std::optional(found - sequences.begin());
}

std::vector<Span> Batch::pad_rows(Index tokens) const {
  std::vector<Span> spans;
  for (const Sequence& sequence : sequences) {
    if (sequence.padded && sequence.tokens.count > 0) spans.push_back(sequence.tokens);
  }
  const Index end = sequences.empty() ? 0 : sequences.back().tokens.end();
  if (end < tokens) spans.push_back({end, tokens - end});
  return spans;
}

Index source_slot(const Tensor& slots, Index sequence, Index accepted) {
  return integer_at(slots, slots.rank() == 1 ? Shape{sequence} : Shape{sequence, accepted - 1});
}

Batch read_batch(const Op& op, const Tensors& inputs, Index tokens, Index sequences, Index null_slot) {
  Batch batch{read_spans(find_role(op, inputs, Role::cu_seqlens), tokens, sequences)};
  const Tensor* has_initial_state = find_role(op, inputs, Role::has_initial_state);
  const Tensor* num_accepted = find_role(op, inputs, Role::num_accepted);
  const Index chunk = op.batch ? op.batch->chunk : 0;
  for (Index n = 0; n < sequences; ++n) {
    Sequence& sequence = batch.sequences[n];
    sequence.first_chunk = batch.chunks;
    if (chunk > 0) batch.chunks += ceil_div(sequence.tokens.count, chunk);
    if (has_initial_state != nullptr) sequence.has_initial_state = integer_at(*has_initial_state, {n}) != 0;
    // An empty sequence is skipped before its count is read.
    if (num_accepted != nullptr && sequence.tokens.count > 0) sequence.accepted = integer_at(*num_accepted, {n});
    if (sequence.accepted < 1) {
      throw InputError(fmt::format("num_accepted of sequence {} is {}; it must be at least 1", n, sequence.accepted));
    }
  }
  mark_padded(op, inputs, null_slot, batch.sequences);
  for (const Sequence& sequence : batch.sequences) {
    if (num_accepted != nullptr && sequence.live()) {
      batch.window = std::max({batch.window, sequence.tokens.count, sequence.accepted});
    }
  }
  return batch;
}

}  // namespace radiance
