// Cuts a part out of a call, going by its op's declaration alone. A cut keeps the call well formed, but not always its
// meaning: half of an axis that the op sums over is another problem. The caller has the reference to tell them apart.
#pragma once

#include "radiance/core/call.hpp"

namespace radiance {

/// By axis id, the positions that stay, in ascending order. An axis that is not named stays whole.
using Kept = std::map<int, std::vector<Index>>;

struct Cut {
  Kept kept;
  Tensors indices;  ///< The index operands of the smaller call.
  Settings params;  ///< Those that change.
};

/// Keeps `window` of a free axis, and what goes with it of the derived ones.
Cut cut_axis(const Call& call, Axis axis, Span window);

/// An element of an output.
struct Place {
  Operand operand;
  Shape index;
};

/// Keeps some sequences with the slots that they use, the null slot, and one trailing pad row. If `stray` lies in
/// another slot or trailing row, that stays too. `tokens` counts from the start of each sequence, and must begin on a
/// chunk's edge.
Cut cut_batch(const Call& call, Span sequences, Span tokens = all, const std::optional<Place>& stray = {});

/// Cuts tensors that are named and shaped like the call's operands.
Tensors apply(const Call& call, const Cut& cut, const Tensors& tensors);
/// The smaller call. Its tensors are its own, and it keeps the recorded pitches.
Capture apply(const Call& call, const Cut& cut);

/// Runs of neighbours in an ascending list.
std::vector<Span> runs_of(const std::vector<Index>& positions);

}  // namespace radiance
