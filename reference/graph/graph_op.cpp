// The op of a capture that carries its own graph, which may have come from anywhere.
#include <fmt/format.h>

#include "radiance/core/error.hpp"
#include "radiance/core/op_builder.hpp"
#include "radiance/reference/equations.hpp"

namespace radiance {
namespace {

void check_fit(const Tensors& tensors, const std::string& group, const std::string& name, const Shape& shape) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) throw InputError(fmt::format("the graph needs {}/{}, which is missing", group, name));
  if (found->second.shape == shape) return;
  throw InputError(fmt::format("{}/{} is {}, but the graph needs {}", group, name, to_string(found->second.shape),
                               to_string(shape)));
}

// The longest prefills take 2^16 steps for each element of their operands.
void check_work(const Graph& graph, const Capture& capture) {
  double elements = 0;
  for (const Tensors* group : {&capture.inputs, &capture.outputs, &graph.constants}) {
    for (const auto& [name, tensor] : *group) elements += static_cast<double>(tensor.size());
  }
  if (const double limit = 0x1p28 + 0x1p19 * elements; graph.work() > limit) {
    throw InputError(fmt::format("the graph takes {:.2g} steps, where the limit for operands of this size is {:.2g}",
                                 graph.work(), limit));
  }
}

void check_graph(const Graph& graph, const Capture& capture) {
  const std::vector<bool> needed = graph.needed();
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!needed[id] || node.kind > Kind::given) continue;
    const bool is_constant = node.kind == Kind::input && graph.constants.contains(node.name);
    const Tensors& tensors = is_constant                ? graph.constants
                             : node.kind == Kind::input ? capture.inputs
                                                        : capture.outputs;
    const std::string group = is_constant ? "constants" : node.kind == Kind::input ? "inputs" : "outputs";
    check_fit(tensors, group, node.name, node.shape);
    if (const Format format = tensors.at(node.name).format; is_float(format) != is_float(node.format))
      throw InputError(
          fmt::format("{}/{} is {}, but the graph needs {}", group, node.name, name(format), name(node.format)));
  }
  Tensors open = capture.outputs;
  for (const Expectation& expectation : graph.expectations()) {
    check_fit(open, "outputs", expectation.output, graph[expectation.node].shape);
    if (expectation.origin != Shape(expectation.origin.size()) || is_packed(open[expectation.output].format))
      throw InputError(fmt::format("the graph must give all of outputs/{}, unpacked", expectation.output));
    open.erase(expectation.output);
  }
  if (!open.empty()) throw InputError(fmt::format("the graph says nothing of outputs/{}", open.begin()->first));
  check_work(graph, capture);
}

constexpr const char* tf32 = "tf32";
constexpr const char* narrow_partials = "narrow-partials";

// A product's format is that of the 16-bit operands, or f32 if there are none.
bool has_product(const Call& call, bool is_narrow) {
  const Graph& graph = *call.capture().graph;
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.kind == Kind::product && !node.is_integer && (node.format != Format::f32) == is_narrow) return true;
  }
  return false;
}

Graph under_recipe(const Graph& graph, const Frame& frame) {
  Graph changed = graph.without_nodes();
  changed.is_traced = true;
  std::vector<int> numbers;
  for (int id = 0; id < graph.size(); ++id) {
    Node node = graph[id];
    const bool multiplies = node.kind == Kind::product && !node.is_integer;
    for (int& argument : node.arguments) {
      argument = numbers[argument];
      if (multiplies && node.format == Format::f32 && frame.uses(tf32))
        argument = convert(Kind::may_round, {&changed, argument}, Format::f32, 0x1p-10).id;
    }
    if (multiplies && node.format != Format::f32 && frame.uses(narrow_partials))
      node.integers = {static_cast<Index>(Summation::narrow_partials)};
    numbers.push_back(changed.add(node));
  }
  for (const Expectation& expectation : graph.expectations())
    changed.expect({expectation.output, numbers[expectation.node]});
  return changed;
}

}  // namespace

Op judged_by_own_graph(OpBuilder op) {
  op.step({tf32,
           "matrix products cut their f32 operands to TF32, as Triton's tl.dot does by default and torch does after "
           "set_float32_matmul_precision(\"high\")",
           [](const Call& call) { return has_product(call, false); }});
  op.step({narrow_partials, "split-K partial sums are rounded to 16 bits, as torch lets cuBLAS do by default",
           [](const Call& call) { return has_product(call, true); }});
  return op.reference([](Frame& frame) {
    const Capture& capture = frame.call().capture();
    check_graph(*capture.graph, capture);
    expect_graph(frame, under_recipe(*capture.graph, frame));
  });
}

std::shared_ptr<const Op> op_of_graph(const Capture& capture) {
  check_graph(*capture.graph, capture);
  OpBuilder op(capture.op, "A traced function.", "");
  const auto add = [&](const std::string& name, const Tensor& tensor, Direction direction) {
    if (tensor.rank() > max_rank) throw InputError(fmt::format("{} has more than {} axes", name, max_rank));
    Form form;
    for (Index axis = 0; axis < tensor.rank(); ++axis) {
      const std::string item = axis + 1 == tensor.rank()   ? "column"
                               : axis + 2 == tensor.rank() ? "row"
                                                           : fmt::format("axis{}", axis);
      form.axes.push_back(op.constant(fmt::format("{}.{}", name, axis), item, tensor.shape[axis]));
    }
    op.operand(
        {.name = name, .direction = direction, .forms = {form}, .format = std::string(radiance::name(tensor.format))});
  };
  for (const auto& [name, tensor] : capture.inputs)
    add(name, tensor, capture.outputs.contains(name) ? Direction::state : Direction::input);
  for (const auto& [name, tensor] : capture.outputs) {
    if (!capture.inputs.contains(name)) add(name, tensor, Direction::output);
  }
  // The graph has these numbers in it already. They are kept for the report, and for a replay.
  for (const auto& [name, value] : capture.params) op.param({.name = name, .values = {lower_case(value)}});
  return std::make_shared<const Op>(judged_by_own_graph(op));
}

}  // namespace radiance
