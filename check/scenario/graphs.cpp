#include "graphs.hpp"

#include <utility>

#include "radiance/core/error.hpp"

namespace radiance::scenario {
namespace {

// Each holds a copy of the pools. Further shapes run directly, as in a server.
constexpr std::size_t most_graphs = 16;

}  // namespace

Graphs::Graph::Graph(const LaidOut& laid_out, const Kernel& kernel, Device& device)
    : buffers(laid_out, device), scratch(kernel, buffers.launch(), device) {
  buffers.load(laid_out);
  scratch.soil(laid_out.fixture);
  perform(device, {&buffers}, scratch, [&] {
    try {
      replay = device.capture([&] { kernel.launch(buffers.launch()); });
    } catch (const std::exception&) {
      // It has just run directly, so the capture is what it cannot do. That is no wrong result.
      replay = nullptr;
    }
  });
}

Trial Graphs::replay(Graph& graph, const Fixture& fixture, JudgeOptions options) {
  device_.configure(fixture.settings);
  const LaidOut laid_out(fixture, device_);
  graph.buffers.load(laid_out);
  Execution execution = std::move(perform(device_, {&graph.buffers}, graph.scratch, graph.replay).front());
  if (options.recipe.empty()) options.recipe = kernel_.recipe;
  options.profile = device_.profile();
  Trial trial{judge(execution.call, options), execution.call};
  for (Finding& finding : execution.damage) trial.verdict.add(std::move(finding));
  if (trial.verdict.is_wrong()) trial.verdict.notes.emplace_back("this was the replay of an earlier step's graph");
  return trial;
}

Trial Graphs::run(Fixture fixture, const JudgeOptions& options) {
  const bool uses_graphs = std::exchange(fixture.settings.at("launch"), "eager") == "graph";
  std::map<std::string, Shape> shapes;
  for (const auto& [name, tensor] : fixture.call.capture().inputs) shapes[name] = tensor.shape;
  try {
    const auto graph = captured_.find(shapes);
    if (uses_graphs && graph != captured_.end() && graph->second.replay) return replay(graph->second, fixture, options);
    Trial trial = run_trial(fixture, kernel_, device_, options);
    // A replay would not say which of its results are narrower than their buffers.
    const bool captures = uses_graphs && graph == captured_.end() && device_.returned_formats().empty();
    if (captures && trial.call && !trial.verdict.is_wrong() && captured_.size() < most_graphs)
      captured_.try_emplace(shapes, LaidOut(fixture, device_), kernel_, device_);
    return trial;
  } catch (const Decline& decline) {
    return {{.status = Status::declined, .notes = {decline.what()}}};
  } catch (const DeviceError& error) {
    Trial trial;
    trial.verdict.add({.kind = "crash", .summary = error.what()});
    return trial;
  }
}

}  // namespace radiance::scenario
