// radiance_oracle._native. Reports cross into Python as JSON, so that they can be pickled.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "python_device.hpp"
#include "radiance/check/json.hpp"
#include "radiance/check/recorded.hpp"
#include "radiance/check/run.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/destination.hpp"
#include "radiance/jobs/save.hpp"
#include "radiance/plugin/library.hpp"
#include "radiance/reference/catalog.hpp"
#include "session.hpp"
#include "tracing.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace radiance::python {
namespace {

void bind_errors(nb::module_& module) {
  nb::exception<InputError>(module, "InputError", PyExc_ValueError).attr("__doc__") =
      "Bad usage or unreadable input. The message names the cause.";
  nb::exception<NoDevice>(module, "NoDevice", PyExc_RuntimeError).attr("__doc__") =
      "The requested device is absent or unusable.";
  nb::exception<Decline>(module, "Decline").attr("__doc__") =
      "Raised by a kernel that does not serve a call. Neither a pass nor a failure.";
  static PyObject* const escape_type =
      PyErr_NewException("radiance_oracle._native.Escape", PyExc_BaseException, nullptr);
  module.attr("Escape") = nb::handle(escape_type);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Interruption& interruption) {
      interruption.error->restore();
    } catch (const Escape& escape) {
      PyErr_SetString(escape_type, escape.cause.c_str());
    }
  });
}

void bind_catalog(nb::module_& module) {
  static constexpr std::array directions{"input", "output", "state"};
  static constexpr std::array param_types{"word", "integer", "real"};
  nb::class_<OperandSpec>(module, "Operand")
      .def_ro("name", &OperandSpec::name)
      .def_ro("doc", &OperandSpec::doc)
      .def_ro("format", &OperandSpec::format)
      .def_ro("optional", &OperandSpec::optional)
      .def_prop_ro("direction", [](const OperandSpec& spec) { return directions[static_cast<int>(spec.direction)]; });
  nb::class_<ParamSpec>(module, "Param")
      .def_ro("name", &ParamSpec::name)
      .def_ro("doc", &ParamSpec::doc)
      .def_prop_ro("default", [](const ParamSpec& spec) { return spec.values.front(); })
      .def_prop_ro("type", [](const ParamSpec& spec) { return param_types[static_cast<int>(spec.type)]; });
  nb::class_<Op>(module, "Op")
      .def_ro("name", &Op::name)
      .def_ro("summary", &Op::summary)
      .def_ro("formula", &Op::formula)
      .def_ro("operands", &Op::operands)
      .def_ro("params", &Op::params)
      .def_prop_ro("settings",
                   [](const Op& op) {
                     Narrowing settings;
                     for (const SettingSpec& spec : setting_specs(op)) settings[spec.name] = spec.values;
                     return settings;
                   })
      .def("__repr__", [](const Op& op) { return "<Op " + op.name + ">"; });
  module.def("ops", all_ops, nb::rv_policy::reference, "Every op of the catalogue.");
  module.def("find_op", find_op, nb::rv_policy::reference, "name"_a);
  module.def("load_ops", [](const std::string& path) { return add_ops_of(open_library(path)); }, "path"_a);
  module.def("intersect", intersect, "op"_a, "left"_a, "right"_a);
}

std::string join_reports(const std::vector<std::string>& texts, const std::vector<std::string>& notes) {
  Report joined{.notes = notes};
  for (const std::string& text : texts) {
    Report part = report_from_json(text);
    if (joined.device.empty()) joined.device = part.device;
    if (joined.shard.run.empty()) joined.shard = part.shard;
    joined.coverage.merge(part.coverage);
    joined.is_cut_short |= part.is_cut_short;
    if (part.not_seen) std::tie(joined.not_seen, joined.layers) = std::tie(part.not_seen, part.layers);
    for (const std::string& note : part.notes) {
      if (!contains(joined.notes, note)) joined.notes.push_back(note);
    }
    std::ranges::move(part.results, std::back_inserter(joined.results));
  }
  return to_json(joined);
}

std::string single_result(const std::string& op, const std::string& kernel, const std::string& subject,
                          const std::string& message, bool crashed) {
  Result result{op, kernel, subject};
  if (crashed) {
    result.verdict.add({.kind = "crash", .summary = message});
  } else {
    result.verdict = {.status = Status::declined, .notes = {message}};
  }
  return to_json(Report{.results = {result}});
}

std::string compare(const Tensors& a, const Tensors& b, std::optional<Index> max_ulp) {
  const auto read = [&](const std::filesystem::path& side) { return Capture{.outputs = side == "A" ? a : b}; };
  return to_json(compare_sides({.files = {"A"}}, {.files = {"B"}}, {read}, {max_ulp, true}));
}

void bind_reports(nb::module_& module) {
  module.def("to_text", [](std::string_view json) { return to_text(report_from_json(json)); }, "json"_a);
  module.def("to_junit", [](std::string_view json) { return to_junit(report_from_json(json)); }, "json"_a);
  module.def("to_html", [](std::string_view json) { return to_html(report_from_json(json)); }, "json"_a);
  module.def("join", join_reports, "reports"_a, "notes"_a);
  module.def("single_result", single_result, "op"_a, "kernel"_a, "case"_a, "message"_a, "crashed"_a);
  module.def("compare", compare, "a"_a, "b"_a, "max_ulp"_a.none(), nb::call_guard<nb::gil_scoped_release>());
  module.def("printable", printable, "text"_a);
}

void bind_destinations(nb::module_& module) {
  module.def("clear_reports", clear_reports, "reports"_a, "inputs"_a);
  module.def("write_text", write_text, "path"_a, "text"_a);
  module.def("prepare_failure_folder", prepare_failure_folder, "folder"_a);
}

}  // namespace
}  // namespace radiance::python

NB_MODULE(_native, module) {
  // Tracebacks that are alive at exit hold kernels; that is no leak worth a warning.
  nb::set_leak_warnings(false);
  module.attr("version") = RADIANCE_VERSION;
  radiance::python::bind_errors(module);
  radiance::python::bind_catalog(module);
  radiance::python::bind_reports(module);
  radiance::python::bind_destinations(module);
  radiance::python::bind_tracing(module);
  radiance::python::bind_session(module);
}
