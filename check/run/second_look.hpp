#pragma once

#include "attempts.hpp"

namespace radiance {

/// One call may not tell 16-bit arithmetic from a small fault: a wrong index can fetch nearly the right value, and
/// extreme values can make a rounding look like a gain. So such a case is tried on other values.
class SecondLook {
 public:
  /// Those values are ordinary ones, as far as `pinned` allows.
  SecondLook(Attempts& attempts, Narrowing pinned) : attempts_(attempts), pinned_(std::move(pinned)) {}

  /// If the other values overrule `first`, one of them is returned in its place.
  Attempt operator()(Attempt first);

 private:
  int looks_at(const Case& tried) const;
  Case with_ordinary_values(Case tried) const;

  Attempts& attempts_;
  Narrowing pinned_;
  Index stayed_coarse_ = 0;
};

}  // namespace radiance
