#include <cmath>

#include "gated_rows.hpp"
#include "linear_layer.hpp"
#include "radiance/reference/equations.hpp"
#include "statistics.hpp"
#include "variation.hpp"

namespace radiance {

void expect_graph(Frame& asked, const Graph& given) {
  std::vector<Expectation> wanted;
  bool packs = false;
  for (const Expectation& expectation : given.expectations()) {
    const Output output(asked, given, expectation);
    packs |= is_packed(output.rounding().format);
    if (output.box().size() > 0 &&
        (given.is_traced || asked.variation().lost || !expect_if_linear_layer(asked, given, output)))
      wanted.push_back(expectation);
  }
  const std::optional<Graph> changed = wanted.empty() ? std::nullopt : varied(given, asked, wanted);
  if (wanted.empty()) return;
  const Graph& graph = changed ? *changed : given;
  const Variation rest{.is_hasty = asked.variation().is_hasty, .memory = asked.variation().memory};
  Frame frame = asked.with(rest);
  std::vector<Output> outputs;
  outputs.reserve(wanted.size());
  for (const Expectation& expectation : wanted) outputs.emplace_back(frame, graph, expectation);
  const bool is_statistical = !packs && needs_statistics(graph);
  const Arithmetic arithmetic{is_statistical ? plausible_deviations : HUGE_VAL, frame.narrowing(Format::f32).rounding,
                              !graph.is_traced};
  if (is_statistical) return expect_statistically(frame, graph, outputs, arithmetic);
  outputs = expect_gated_rows(frame, graph, std::move(outputs), arithmetic);
  if (outputs.empty()) return;
  Evaluator(frame, graph, targets_of(outputs), {.arithmetic = arithmetic, .joins_targets = true})
      .run(frame,
           [&](Frame& own, Index, Index target, const Block& strip) { outputs[target].expect(own, strip, nullptr); });
}

}  // namespace radiance
