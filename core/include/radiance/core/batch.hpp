#pragma once

#include "radiance/core/op.hpp"

namespace radiance {

struct Sequence {
  Span tokens;
  bool padded = false;  ///< It only fills the batch, and changes no state.

  bool live() const { return !padded && tokens.count > 0; }
};

/// The independent sequences of a call, as its op's structures find them.
struct Batch {
  std::optional<Axis> tokens;  ///< The axis along which they lie, if the op has sequences.
  Index step = 1;              ///< A sequence can be cut after any multiple of this many tokens.
  std::vector<Sequence> sequences;
};

}  // namespace radiance
