#pragma once

#include "serving.hpp"
#include "states.hpp"

namespace radiance::scenario {

/// The slots of one state, kept from step to step. They start as poison, and freeing one does not clean it.
class Pool {
 public:
  /// `widest` is a case of one live sequence, with as many tokens as any step may roll back over.
  Pool(const Case& widest, const StateUse& use, Index seats);

  /// Puts the pool and the batch's slots, or copies of the batch's states, in place of those that were drawn.
  void supply(const Fixture& drawn, const StateUse& use, const std::vector<Placed>& batch, Capture& capture) const;
  /// Keeps what a kernel left.
  void collect(const Call& call, const StateUse& use, const std::vector<Placed>& batch);
  /// Stands in for a kernel: gives the batch's slots freshly drawn states.
  void draw_states(const std::vector<Placed>& batch);

  /// "slot 3", or "slots 3,1,4" if a seat has one for each draft token.
  std::string describe(Index seat) const;

 private:
  Index slot(Index seat, Index column = 0) const { return slots_[seat * columns_ + column]; }
  Tensor slot_table(const Tensor& drawn, const std::vector<Placed>& batch) const;

  Case widest_;
  StateUse use_;
  Tensor contents_;
  Index null_slot_ = 0;
  Index columns_ = 1;
  std::vector<Index> slots_;
  Index drawn_ = 0;
};

}  // namespace radiance::scenario
