// Declares the op of a torch function, from what ro.op has found out about it.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <set>

#include "radiance/core/error.hpp"
#include "radiance/fixtures/case.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/reference/equations.hpp"
#include "radiance/reference/fills.hpp"
#include "tracing.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace radiance::python {
namespace {

using Range = std::pair<double, double>;
using Kinds = std::map<std::string, std::pair<std::string, Shape>>;

// What the user's function raises is bad input, and never a fault of the kernel.
template <class Result, class... Arguments>
Result call_python(nb::handle function, const Arguments&... arguments) {
  const nb::gil_scoped_acquire gil;
  try {
    return nb::cast<Result>(function(arguments...));
  } catch (const nb::python_error& error) {
    throw InputError(nb::str(error.value()).c_str());
  }
}

// The catalogue outlives the interpreter, so it never lets go of a function.
Formula formula_of(nb::handle function) {
  if (function.is_none()) return {};
  return [function = function.inc_ref()](const Sizes& sizes) { return call_python<Index>(function, sizes.values); };
}

class TracedOp {
 public:
  explicit TracedOp(const std::string& name) : op_(name, "A traced function.", "") {}

  void axis(const std::string& name, Index least, Index most, Index multiple, nb::handle infer) {
    AxisSpec spec{
        .name = name, .item = name, .doc = "an axis of the op", .min = least, .max = most, .multiple = multiple};
    for (const Index edge : {16, 32, 64, 128, 256, 1024, 4096, 8192}) {
      if (edge >= least && edge <= most) spec.edges.push_back(edge);
    }
    spec.infer = formula_of(infer);
    op_.axis(std::move(spec));
  }

  void derived(const std::string& name, const std::string& item, nb::handle size) {
    op_.derived(name, item, name, formula_of(size));
  }
  void choice(const std::string& name, std::vector<std::string> values) {
    op_.choice({name, "A format", std::move(values)});
  }
  void param(const std::string& name, const std::string& type, std::vector<std::string> values) {
    op_.param({name, "An argument",
               type == "real"      ? ParamType::real
               : type == "integer" ? ParamType::integer
                                   : ParamType::word,
               std::move(values)});
  }

  void operand(const std::string& name, const std::vector<int>& numbers, const std::string& format, bool is_read,
               bool is_written, std::optional<Range> range, std::optional<int> indexed, bool distinct) {
    if (numbers.size() > max_rank) throw InputError(name + " has more than " + std::to_string(max_rank) + " axes");
    std::vector<Axis> axes;
    axes.reserve(numbers.size());
    for (const int number : numbers) axes.push_back({number});
    const Fill fill = indexed ? Fill()
                      : range ? fills::within(range->first, range->second)
                              : fills::any_format(fills::moderate());
    OperandSpec& spec = op_[op_.input(name, "", axes, format, is_read ? fill : Fill())];
    if (is_written) spec.direction = is_read ? Direction::state : Direction::output;
    if (indexed) spec.indexes = Axis{*indexed};
    spec.distinct = distinct;
    if (!distinct) return;
    if (axes.size() != 1 || !indexed) throw InputError(name + " can be distinct only if it is an index with one axis");
    if (*indexed != axes[0].id) op_.at_most(axes[0], {*indexed});
  }

  void finish(nb::handle work, nb::handle graph) {
    op_->work = formula_of(work);
    op_->graph = [graph = graph.inc_ref()](const Capture& capture) {
      Kinds kinds;
      for (const auto& [name, tensor] : capture.inputs)
        kinds[name] = {std::string(radiance::name(tensor.format)), tensor.shape};
      return std::make_shared<const Graph>(call_python<Graph>(graph, kinds, capture.params));
    };
    Op op = judged_by_own_graph(op_);
    std::set<std::string> names;
    for (const SettingSpec& spec : setting_specs(op)) {
      if (!names.insert(spec.name).second)
        throw InputError(spec.name + " is already a setting of case lines; rename that axis or argument");
    }
    replace_op(std::move(op));
  }

 private:
  OpBuilder op_;
};

}  // namespace

void bind_traced_op(nb::module_& module) {
  nb::class_<TracedOp>(module, "OpDeclaration")
      .def(nb::init<std::string>())
      .def("axis", &TracedOp::axis, "name"_a, "least"_a, "most"_a, "multiple"_a, "infer"_a.none())
      .def("derived", &TracedOp::derived)
      .def("choice", &TracedOp::choice)
      .def("param", &TracedOp::param)
      .def("operand", &TracedOp::operand, "name"_a, "axes"_a, "format"_a, "is_read"_a, "is_written"_a, "range"_a.none(),
           "indexed"_a.none(), "distinct"_a)
      .def("finish", &TracedOp::finish);
}

}  // namespace radiance::python
