#include "session.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python_device.hpp"
#include "radiance/check/json.hpp"
#include "radiance/jobs/case_choice.hpp"
#include "radiance/jobs/replay.hpp"
#include "radiance/jobs/save.hpp"
#include "radiance/jobs/scenario.hpp"
#include "radiance/reference/catalog.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace radiance::python {
namespace {

bool stop_on_ctrl_c() {
  in_python([] {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
  return false;
}

// A traced op is in the catalogue by the time that it is run.
JudgeOptions accepting(const std::vector<std::string>& accept) {
  for (const std::string& op : check_accepted(accept)) find_op(op);
  return {.accept = accept};
}

ShowProgress shown_in_python(const ShowProgress& show) {
  return [&show](const std::string& state, double share) { in_python([&] { show(state, share); }); };
}

// Kernels on one device. For `run`, a second one is the baseline whose bits the first must match. The methods are
// called without the GIL.
class Session {
 public:
  Session(std::vector<PythonKernel> kernels, nb::object memory, nb::object prepare, Index workers,
          std::optional<double> timeout, const std::function<void()>& on_death)
      : kernels_(std::move(kernels)),
        device_(std::move(memory), std::move(prepare)),
        isolation_{workers, timeout, stop_on_ctrl_c, [on_death] { in_python(on_death); }} {}

  std::string run(const CaseChoice& choice, std::optional<Index> max_ulp, const std::vector<std::string>& accept,
                  const std::string& rerun_command, const std::string& save_to,
                  const std::function<void(const std::string&)>& on_case, const ShowProgress& progress) {
    KernelRun run = choice.plan(device_.bind(kernels_.front()));
    if (kernels_.size() > 1) run.twin = device_.bind(kernels_.back());
    RunOptions& options = run.options;
    options.judge = accepting(accept);
    options.judge.max_ulp = max_ulp;
    options.excuses_gaps = isolation_.workers != 0 || !device_.survives_faults();
    options.rerun_command = rerun_command;
    options.isolation = isolation_;
    options.on_case = [&](const std::string& line) { in_python([&] { on_case(line); }); };
    Report report = run_with_progress({run}, device_, shown_in_python(progress));
    if (!save_to.empty()) save_failures(report, {run}, save_to, device_);
    return to_json(report);
  }

  std::string replay(const std::vector<std::string>& paths, const std::vector<std::string>& accept, bool every_file,
                     const ShowProgress& progress) {
    return to_json(replay_captures(bound_kernels(), paths, device_,
                                   {.judge = accepting(accept),
                                    .isolation = isolation_,
                                    .lists_other_ops = every_file,
                                    .needs_every_file = every_file,
                                    .show_progress = shown_in_python(progress)}));
  }

  std::string scenario(const CaseChoice& choice, std::optional<Index> steps, const std::string& schedule,
                       const std::vector<std::string>& accept, const std::string& rerun_command,
                       const ShowProgress& progress) {
    const std::vector<Kernel> kernels = bound_kernels();
    ScenarioOptions options = plan_scenarios(choice, steps, kernels, !schedule.empty());
    options.run.judge = accepting(accept);
    options.run.rerun_command = rerun_command;
    options.run.isolation = isolation_;
    if (schedule.empty()) return to_json(run_line_ups(kernels, device_, options, shown_in_python(progress)));
    const Result result = run_schedule(parse_schedule(schedule), kernels, device_, options);
    return to_json(Report{device_.description(), {result}});
  }

  std::string record(const std::string& line, const std::string& path, const Settings& meta) {
    const Kernel kernel = device_.bind(kernels_.front());
    const Verdict verdict = record_case(kernel, {parse_case(find_op(kernel.op), line)}, path, meta, device_,
                                        {.judge = {.explain = false}, .isolation = isolation_});
    return to_json(Report{device_.description(), {{kernel.op, kernel.name, line, false, verdict}}});
  }

 private:
  std::vector<Kernel> bound_kernels() {
    std::vector<Kernel> kernels;
    for (const PythonKernel& kernel : kernels_) kernels.push_back(device_.bind(kernel));
    return kernels;
  }

  std::vector<PythonKernel> kernels_;
  PythonDevice device_;
  Isolation isolation_;
};

}  // namespace

void bind_session(nb::module_& module) {
  nb::class_<PythonKernel>(module, "Kernel")
      .def(nb::init<std::string, std::string, nb::object, std::string, Narrowing, std::vector<std::string>>(), "name"_a,
           "op"_a, "launch"_a, "recipe"_a, "serves"_a, "laws"_a);
  nb::class_<CaseChoice>(module, "CaseChoice")
      .def(nb::init<std::optional<Index>, std::optional<Index>, std::optional<Index>, std::optional<Index>,
                    std::optional<Index>, std::string, std::string, std::vector<std::string>, std::vector<std::string>,
                    bool, bool, std::string, bool>(),
           "cases"_a = nb::none(), "seed"_a = nb::none(), "tp"_a = nb::none(), "tokens"_a = nb::none(),
           "failure_limit"_a = nb::none(), "model"_a = "", "shard"_a = "", "lines"_a = nb::tuple(),
           "assignments"_a = nb::tuple(), "skips_shrinking"_a = false, "skips_far_offsets"_a = false, "budget"_a = "",
           "is_on_gpu"_a = false)
      .def("narrowing", &CaseChoice::narrowing, "op"_a)
      .def("check_assignments", &CaseChoice::check_assignments, "ops"_a);
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Session>(module, "Session")
      .def(nb::init<std::vector<PythonKernel>, nb::object, nb::object, Index, std::optional<double>,
                    const std::function<void()>&>(),
           "kernels"_a, "memory"_a, "prepare"_a, "workers"_a, "timeout"_a.none(), "on_death"_a)
      .def("run", &Session::run, "choice"_a, "max_ulp"_a.none(), "accept"_a, "rerun_command"_a, "save_to"_a,
           "on_case"_a, "progress"_a, without_gil)
      .def("replay", &Session::replay, "paths"_a, "accept"_a, "every_file"_a, "progress"_a, without_gil)
      .def("scenario", &Session::scenario, "choice"_a, "steps"_a.none(), "schedule"_a, "accept"_a, "rerun_command"_a,
           "progress"_a, without_gil)
      .def("record", &Session::record, "case"_a, "path"_a, "meta"_a, without_gil);
  nb::class_<ProgressLine>(module, "ProgressLine")
      .def(nb::init<bool>(), "is_terminal"_a)
      .def("update", &ProgressLine::update, "seconds"_a, "state"_a, "share"_a);
  module.def("parse_seconds", parse_seconds, "text"_a);
  module.def("set_building", set_building, "is_building"_a);
}

}  // namespace radiance::python
