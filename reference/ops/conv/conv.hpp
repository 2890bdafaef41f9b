#pragma once

#include "../common.hpp"

namespace radiance::ops {

/// The causal convolution, as a stage that ops declare and compose.
struct Conv {
  Axis channels;
  Axis taps;
  Operand x, weight, bias, state, slot;

  static Conv declare(OpBuilder& op, const StatefulBatch& batch, Operand slot, Axis channels);
  /// x as the first columns of the layer's projection, and the state as serving stores it.
  static Settings preset(const Model& model);

  /// The weights of some channels.
  struct Filter {
    Span channels;
    Balls weights;  ///< A row for each tap.
    Balls offsets;  ///< Without a bias it has no rows.
    std::optional<Narrow> products;
    std::optional<Narrow> total;
    Index unrounded = 0;  ///< Of the products.

    /// On Balls or on Enclosures.
    template <class Values>
    Values sums(const Values& window, const Values& tap_weights, const Values& addend) const {
      const Values result = convolve(window, tap_weights, addend, products, unrounded);
      return total ? narrow(result, *total) : result;
    }
  };
  Filter filter(const Frame& frame, Span channel_span) const;
  /// The inputs of some tokens of sequence `n`, below the taps - 1 that come before them.
  Balls window(const Frame& frame, Index n, Span tokens, Span channel_span) const;
  /// The state after the call, for every live sequence.
  void expect_states(Frame& frame, bool speculative) const;
};

}  // namespace radiance::ops
