#include "cut_graph.hpp"

#include <algorithm>

#include "radiance/core/error.hpp"
#include "radiance/core/graph.hpp"

namespace radiance::cli {
namespace {

// The size may be a factor of an axis, as in [tokens * heads, channels].
void fit_reshape(Shape& shape, Index elements, Index size, Index kept) {
  if (element_count(shape) == elements) return;
  auto axis = std::ranges::find(shape, size);
  if (axis == shape.end()) axis = std::ranges::find_if(shape, [&](Index extent) { return extent % size == 0; });
  if (axis != shape.end()) *axis = *axis / size * kept;
}

// Constants stay whole, since the function will close over the same ones when the fixture is replayed.
Graph with_extent(const Graph& graph, Index size, Index kept) {
  Graph smaller = graph.without_nodes();
  const std::vector<bool> needed = graph.needed();
  std::vector<int> numbers(graph.size());
  for (int id = 0; id < graph.size(); ++id) {
    if (!needed[id]) continue;
    Node node = graph[id];
    for (int& argument : node.arguments) argument = numbers[argument];
    const bool is_operand =
        node.kind == Kind::given || (node.kind == Kind::input && !graph.constants.contains(node.name));
    if (is_operand || node.kind == Kind::positions || node.kind == Kind::expand) {
      std::ranges::replace(node.integers, size, kept);
    } else if (node.kind == Kind::reshape) {
      fit_reshape(node.integers, element_count(smaller[node.arguments[0]].shape), size, kept);
    } else if (node.kind == Kind::slice && node.integers[2] == size) {
      node.integers[2] = kept;
    }
    numbers[id] = smaller.add(node);
  }
  for (const Expectation& expectation : graph.expectations())
    smaller.expect({expectation.output, numbers[expectation.node]});
  return smaller;
}

}  // namespace

Tensors cut_extent(const Tensors& tensors, Index size, Span window) {
  Tensors parts = tensors;
  for (auto& [name, part] : parts) {
    if (std::ranges::count(part.shape, size) == 0) continue;
    for (Index axis = 0; axis < part.rank(); ++axis) {
      if (part.shape[axis] == size) part = part.slice(axis, window.begin, window.count);
    }
    part = part.clone();
  }
  return parts;
}

Capture cut_extent(Capture capture, Index size, Span window) {
  for (const auto& [name, value] : capture.params) {
    if (value == std::to_string(size)) throw InputError("the parameter " + name + " may be that size");
  }
  for (const Tensors* tensors : {&capture.inputs, &capture.outputs}) {
    for (const auto& [name, tensor] : *tensors) {
      if (capture.strides.contains(name) && capture.strides.at(name) == dense_strides(tensor.shape))
        capture.strides.erase(name);
    }
  }
  capture.graph = std::make_shared<Graph>(with_extent(*capture.graph, size, window.count));
  capture.inputs = cut_extent(capture.inputs, size, window);
  capture.outputs = cut_extent(capture.outputs, size, window);
  return capture;
}

}  // namespace radiance::cli
