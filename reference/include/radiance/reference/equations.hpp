// References that are written as mathematics, and evaluated as graphs.
#pragma once

#include "radiance/core/expression.hpp"
#include "radiance/core/op_builder.hpp"
#include "radiance/reference/frame.hpp"

namespace radiance {

/// Judges a call by a graph whose sources and expectations name the call's operands.
void expect_graph(Frame& frame, const Graph& graph);

/// Builds the graph of one call under one recipe.
class Equations {
 public:
  explicit Equations(const Frame& frame) : frame(frame) {}

  /// An input, or what a state held before the call.
  Expression operator[](Operand input) { return source(Kind::input, input, frame.input(input)); }
  /// The kernel's own output, for what follows from a value that it was free to choose.
  Expression given(Operand output) { return source(Kind::given, output, *frame.call().output(output)); }
  Expression positions(Index count) { return radiance::positions(graph, count); }

  /// Rounds only if the recipe has the step.
  Expression narrow_if(std::string_view step, Expression x, Format format) const {
    return frame.uses(step) && format != Format::f32 ? convert(Kind::round, x, format) : x;
  }
  /// The output holds the value from `origin` on.
  void expect(Operand output, Expression value, Shape origin = {}) {
    graph.expect({frame.call().op()[output].name, value.id, std::move(origin)});
  }

  const Frame& frame;
  Graph graph;

 private:
  Expression source(Kind kind, Operand which, const Tensor& tensor) {
    return operand(graph, kind, frame.call().op()[which].name, tensor.format, tensor.shape);
  }
};

/// For OpBuilder::reference.
inline std::function<void(Frame&)> equations(std::function<void(Equations&, const Frame&)> write) {
  return [write = std::move(write)](Frame& frame) {
    Equations e(frame);
    write(e, frame);
    expect_graph(frame, e.graph);
  };
}

/// The op of a capture that carries its graph. Throws an InputError if the graph does not fit the capture's tensors.
std::shared_ptr<const Op> op_of_graph(const Capture& capture);
/// Finishes an op each of whose calls carries its graph.
Op judged_by_own_graph(OpBuilder op);

}  // namespace radiance
