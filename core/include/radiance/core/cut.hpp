// Cuts a part out of a call, going by its op's declaration alone. A cut keeps the call well formed, but not always its
// meaning: half of an axis that the op sums over is another problem. The caller has the reference to tell them apart.
#pragma once

#include "radiance/core/call.hpp"

namespace radiance {

/// By axis id, the positions that stay, in ascending order. An axis that is not named stays whole.
using Kept = std::map<int, std::vector<Index>>;

struct Cut {
  Kept kept;
  /// By axis id, what an index becomes if its position does not stay. Without an entry, that is an InputError.
  std::map<int, Index> lost;
  Tensors indices;  ///< Index operands that take more than cutting and renumbering.
  Settings params;  ///< Those that change.
};

/// Keeps `window` of a free axis, and what goes with it of the derived ones.
Cut cut_axis(const Call& call, Axis axis, Span window);

/// An element of an output.
struct Place {
  Operand operand;
  Shape index;
};

/// Some sequences of a batch, or some tokens of each.
struct Portion {
  Span sequences;
  Span tokens = all;  ///< Counts from the start of each sequence, and begins at a multiple of the batch's step.
  /// Whether what the sequences do not use goes too, but for a sample of it. If not, pools stay whole.
  bool trims = false;
  std::optional<Place> stray;  ///< Stays, even if no sequence uses it.
};
Cut cut_batch(const Call& call, const Portion& portion);

/// What a sequence hands from one call to the next. The two are the same for a state.
struct Carry {
  Operand before;
  Operand after;
};
std::vector<Carry> carries_of(const Op& op);
/// Makes `rest` go on from where the only sequence of `head` ended. `reached` holds each Carry::after by name. Throws
/// Decline if the op cannot do that.
void resume(const Call& head, const Tensors& reached, Capture& rest);

/// Cuts tensors that are named and shaped like the call's operands.
Tensors apply(const Call& call, const Cut& cut, const Tensors& tensors);
/// The smaller call. Its tensors are its own, and it keeps the recorded pitches.
Capture apply(const Call& call, const Cut& cut);

/// Runs of neighbours in an ascending list.
std::vector<Span> runs_of(const std::vector<Index>& positions);

}  // namespace radiance
