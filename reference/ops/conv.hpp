#pragma once

#include "common.hpp"

namespace radiance::ops {

/// The causal convolution, as a stage that ops declare and compose.
struct Conv {
  Axis channels;
  Axis taps;
  Operand x, weight, bias, state, slot;

  static Conv declare(OpBuilder& op, const StatefulBatch& batch, Operand slot, Axis channels);
  /// x as the first columns of the layer's projection, and the state as serving stores it.
  static Settings preset(const Model& model);

  /// Gives the sums before the activation, for any tokens of sequence `n`.
  using Sums = std::function<Balls(Span tokens)>;
  Sums sums(const Frame& frame, Index n, Span channel_span) const;
  /// The state after the call, for every live sequence.
  void expect_states(Frame& frame, bool speculative) const;
};

}  // namespace radiance::ops
