// Where a graph's expectation lies in the call's outputs.
#pragma once

#include "evaluator.hpp"

namespace radiance {

/// The node of a packed output has one more axis, for the two nibbles of a byte. A region's origin carries that too.
class Output {
 public:
  Output(const Frame& frame, const Graph& graph, const Expectation& expectation);

  Operand operand() const { return operand_; }
  int node() const { return node_; }
  const Box& box() const { return values_.box; }
  Narrow rounding() const { return rounding_; }
  /// The kernel's values over a box of the node: where they lie, and dense.
  Block stored(const Box& box) const { return values_.part(box); }
  Block observed(const Box& box) const;
  /// Tells the judge that a first pass has accepted a box of two or three axes.
  void settle(Frame& frame, const Box& box, Screen found) const;
  /// Hands a dense block to the judge. `plausible` may be null.
  void expect(Frame& frame, const Block& block, double* plausible) const;

 private:
  Operand operand_;
  int node_;
  Shape origin_;
  Block values_;
  Narrow rounding_;
};

std::vector<Target> targets_of(const std::vector<Output>& outputs);

}  // namespace radiance
