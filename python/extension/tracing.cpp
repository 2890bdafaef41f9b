#include "tracing.hpp"

#include <nanobind/operators.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "radiance/check/json.hpp"
#include "radiance/check/recorded.hpp"
#include "radiance/golden/graph_text.hpp"
#include "radiance/reference/equations.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace radiance::python {
namespace {

Format format(const std::string& name) { return parse_format(name).value(); }
Kind kind(const std::string& name) { return parse_kind(name).value(); }

void bind_expression(nb::module_& module) {
  using X = Expression;
  nb::class_<X>(module, "Expression")
      .def_prop_ro("shape", &X::shape)
      .def_prop_ro("is_integer", [](X x) { return x.node().is_integer; })
      .def("real", &X::real)
      .def("reshape", reshape)
      .def("permute", permute)
      .def("expand", expand)
      .def("slice", slice, "axis"_a, "first"_a, "count"_a, "step"_a = 1)
      .def("gather", gather)
      .def("scatter", [](X base, Index axis, X index, X values, bool adds,
                         const std::string& sums) { return scatter(base, axis, index, values, adds, format(sums)); })
      .def(
          "apply",
          [](X x, const std::string& name, std::vector<X> others) {
            others.insert(others.begin(), x);
            return elementwise(kind(name), others);
          },
          "kind"_a, "others"_a = std::vector<X>())
      .def(
          "convert",
          [](X x, const std::string& name, const std::string& to, double lost) {
            return convert(kind(name), x, format(to), lost);
          },
          nb::arg("kind"), nb::arg("format"), nb::arg("lost_share") = 0.0)
      .def("reinterpret",
           [](X x, const std::string& from, const std::string& to) { return reinterpret(x, format(from), format(to)); })
      .def("along", [](X x, const std::string& name, Index axis) { return along(kind(name), x, axis); })
      .def("top", [](X x, Index axis, Index count, bool is_sorted) { return top(x, axis, count, is_sorted); })
      .def("product", [](X left, X right,
                         const std::string& narrow) { return product(left, right, Summation::in_f32, format(narrow)); })
      .def("shift", shift_of)
      .def("tanh", [](X x) { return tanh(x); })
      .def(-nb::self)
      .def(nb::self + nb::self)
      .def(
          "__sub__", [](X x, X y) { return x - y; }, nb::is_operator())
      .def(nb::self * nb::self)
      .def(
          "__truediv__", [](X x, X y) { return x / y; }, nb::is_operator())
      .def(
          "__lt__", [](X x, X y) { return x < y; }, nb::is_operator())
      .def(nb::self + double())
      .def(nb::self * double());
  module.def("concatenate", concatenate, "parts"_a, "axis"_a);
}

void bind_graph(nb::module_& module) {
  nb::class_<Tensor>(module, "HostTensor")
      .def("__init__", [](Tensor* tensor, nb::handle owner, std::uintptr_t address, const std::string& name,
                          Shape shape, Shape strides) {
        const auto release = [](void* object) {
          const nb::gil_scoped_acquire gil;
          nb::handle(static_cast<PyObject*>(object)).dec_ref();
        };
        new (tensor) Tensor{format(name), std::move(shape), std::move(strides), reinterpret_cast<std::byte*>(address),
                            std::shared_ptr<void>(owner.inc_ref().ptr(), release)};
      });
  nb::class_<Graph>(module, "Graph")
      .def(nb::init())
      .def("input", [](Graph& graph, const std::string& name, const std::string& dtype,
                       const Shape& shape) { return operand(graph, Kind::input, name, format(dtype), shape); })
      .def("constant", constant)
      .def("positions", positions)
      .def("expect_results",
           [](Graph&, const std::vector<std::tuple<std::string, Expression, std::string>>& named) {
             std::vector<TracedResult> results;
             results.reserve(named.size());
             for (const auto& [name, value, dtype] : named) results.push_back({name, value, format(dtype)});
             expect_results(results);
           })
      .def("with_constants",
           [](Graph graph, Tensors constants) {
             graph.constants = std::move(constants);
             return graph;
           })
      .def("text", [](const Graph& graph) { return to_text(graph); })
      .def_prop_ro("work", &Graph::work);
}

std::string judge_traced(const std::string& name, const Graph& graph, Tensors inputs, Tensors outputs,
                         const std::string& recipe, const std::vector<std::string>& accept) {
  check_accepted(accept);
  Capture capture{
      .op = name, .inputs = std::move(inputs), .outputs = std::move(outputs), .graph = std::make_shared<Graph>(graph)};
  return to_json(check_captures({name}, {[&](const auto&) { return capture; }}, {.recipe = recipe, .accept = accept}));
}

}  // namespace

void bind_tracing(nb::module_& module) {
  bind_expression(module);
  bind_graph(module);
  bind_traced_op(module);
  module.def("judge_traced", judge_traced, "name"_a, "graph"_a, "inputs"_a, "outputs"_a, "recipe"_a, "accept"_a,
             nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace radiance::python
