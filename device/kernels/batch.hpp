// How a kernel finds the sequences of a batch that updates state slots. The host never reads these operands.
#pragma once

#include "radiance/device/packs.hpp"

namespace radiance::kernels {

inline int extent(const Launch& call, std::string_view operand, int axis) {
  return static_cast<int>(call[operand].shape[axis]);
}
inline int blocks_for(Index items, Index per_block) { return static_cast<int>(ceil_div(items, per_block)); }

/// An index operand of any integer format. Only the low bytes of an entry are read.
template <class Low>
struct Integers {
  const std::byte* data = nullptr;
  Index row_bytes = 0;
  Index column_bytes = 0;  ///< Zero for a vector, which so has the same entry in every column.

  explicit Integers(const Tensor* tensor) {
    if (tensor == nullptr) return;
    data = tensor->data;
    row_bytes = tensor->strides[0] * tensor->element_bytes();
    if (tensor->rank() > 1) column_bytes = tensor->strides[1] * tensor->element_bytes();
  }

  RADIANCE_DEVICE int operator()(unsigned row, unsigned column = 0) const {
    return *reinterpret_cast<const Low*>(data + row * row_bytes + column * column_bytes);
  }
  /// For warm_cache(), where the entry may still change to or from anything. It stays out of the first-level cache.
  RADIANCE_DEVICE int guess(unsigned row) const {
    return *reinterpret_cast<const volatile Low*>(data + row * row_bytes);
  }
  RADIANCE_DEVICE int value_or(int row, int absent) const { return data != nullptr ? (*this)(row) : absent; }
};

/// Whether the index is in [0, count).
RADIANCE_DEVICE bool is_below(int index, int count) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(count);
}

struct Sequence {
  int begin;  ///< Its first row.
  int length;
  int accepted;
  int slot;  ///< Where its state is read from.
  bool has_history;
  bool is_padded;
};

/// The rows after the last sequence count as one more, padded, sequence.
struct Sequences {
  Integers<int> cu_seqlens, slots, num_accepted;
  Integers<std::uint8_t> has_initial_state;
  int count, rows, null_slot;
  bool zeroes_pad_rows;
  bool is_plain;  ///< One token each, with history.

  Sequences(const Launch& call, std::string_view token_operand)
      : cu_seqlens(call.find("cu_seqlens")),
        slots(&call["slot"]),
        num_accepted(call.find("num_accepted")),
        has_initial_state(call.find("has_initial_state")),
        count(extent(call, "slot", 0)),
        rows(extent(call, token_operand, 0)),
        null_slot(static_cast<int>(call.integer("null_slot"))),
        zeroes_pad_rows(call.word("pad_rows") == "zero"),
        is_plain(cu_seqlens.data == nullptr && num_accepted.data == nullptr && has_initial_state.data == nullptr) {}

  /// How many sequences a grid must cover, with the trailing one if there can be such rows and they are to be written.
  int to_cover(bool writes_trailing_rows) const {
    return count + (writes_trailing_rows && (cu_seqlens.data != nullptr || rows > count) ? 1 : 0);
  }

  RADIANCE_DEVICE int boundary(int n) const { return cu_seqlens.value_or(n, n); }

  RADIANCE_DEVICE Sequence plain(int n, int slot) const { return {n, 1, 1, slot, true, slot == null_slot}; }

  RADIANCE_DEVICE Sequence operator[](int n) const {
    if (n == count) return {boundary(n), rows - boundary(n), 1, null_slot, false, true};
    int slot = slots(n);
    if (is_plain) return plain(n, slot);
    const int begin = boundary(n);
    const int length = boundary(n + 1) - begin;
    const int accepted = num_accepted.value_or(n, 1);
    const bool has_history = has_initial_state.value_or(n, 1) != 0;
    // The count of an empty sequence may be anything.
    if (accepted > 1 && length > 0 && slots.column_bytes != 0) slot = slots(n, accepted - 1);
    // A discarded step.
    if (accepted == 0) slot = null_slot;
    return {begin, length, accepted, slot, has_history, slot == null_slot};
  }

  /// Cuts every sequence into tiles of `Size` rows from its own start, and calls `visit(sequence, position)` for those
  /// that start in rows [index * Size, (index + 1) * Size). So a grid over rows meets each tile once.
  template <int Size, class Visit>
  RADIANCE_DEVICE void for_each_tile(int index, const Visit& visit) const {
    const int first = index * Size;
    if (first >= rows) return;
    int n = 0;
    for (int last = count; n < last;) {
      const int middle = (n + last) / 2;
      if (boundary(middle + 1) > first) {
        last = middle;
      } else {
        n = middle + 1;
      }
    }
    for (bool is_done = false; !is_done; ++n) {
      const Sequence sequence = (*this)[n];
      const int position = (gpu::larger(first - sequence.begin, 0) + Size - 1) / Size * Size;
      if (position < sequence.length) visit(sequence, position);
      is_done = n == count || sequence.begin + sequence.length - first >= Size;
    }
  }
};

}  // namespace radiance::kernels
