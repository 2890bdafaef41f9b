#pragma once

#include "radiance/core/call.hpp"

namespace radiance {

enum class Use : std::uint8_t {
  used,  ///< Read, or written with what the reference gives.
  free,  ///< May hold anything.
  zero,  ///< Must be written with zeros.
  kept,  ///< Must keep its bits.
};

/// What a call does with the elements of one operand. That depends on one axis, or on a few neighbouring ones.
struct Usage {
  Index axis = 0;  ///< The place of the first such axis in the operand's shape.
  Index run = 1;   ///< How many elements in a row, in C order, share an entry.
  /// An entry for each index along those axes, in C order. Empty if every element is used.
  std::vector<Use> uses;
  std::vector<Index> positions;  ///< Of each entry's token in its sequence. Empty if entries are not tokens.
  std::string finding;           ///< The kind of finding if an element is not zero or kept as it must be.
  std::string breach;            ///< What that finding says after "5 elements".
  std::string rule;              ///< The parameter and value that ask for it, if any do.

  Usage() = default;
  /// Gives `use` to every index along `count` axes from `first` on.
  Usage(const Shape& shape, Index first, Index count, Use use);

  /// `element` counts in C order.
  Index entry_of(Index element) const { return element / run % std::ssize(uses); }
  Use of(Index element) const { return uses.empty() ? Use::used : uses[entry_of(element)]; }
  /// The runs of entries that have this use.
  std::vector<Span> spans(Use use) const;
};

/// Of an operand that the call has: what the kernel finds there is used or free.
Usage reads_of(const Call& call, Operand operand);
/// What it leaves there. That depends on one axis at most.
Usage writes_of(const Call& call, Operand operand);

}  // namespace radiance
