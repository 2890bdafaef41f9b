#include <cmath>

#include "linear_layer.hpp"
#include "radiance/reference/equations.hpp"
#include "statistics.hpp"

namespace radiance {

void expect_graph(Frame& frame, const Graph& graph) {
  std::vector<Output> outputs;
  for (const Expectation& expectation : graph.expectations()) {
    const Output output(frame, graph, expectation);
    if (output.box().size() > 0 && (graph.is_traced || !expect_if_linear_layer(frame, graph, output)))
      outputs.push_back(output);
  }
  if (outputs.empty()) return;
  const bool is_statistical = needs_statistics(graph);
  const Arithmetic arithmetic{is_statistical ? plausible_deviations : HUGE_VAL, frame.narrowing(Format::f32).rounding,
                              !graph.is_traced};
  if (is_statistical) return expect_statistically(frame, graph, outputs, arithmetic);
  Evaluator(frame, graph, targets_of(outputs), {arithmetic})
      .run(frame,
           [&](Frame& own, Index, Index target, const Block& strip) { outputs[target].expect(own, strip, nullptr); });
}

}  // namespace radiance
