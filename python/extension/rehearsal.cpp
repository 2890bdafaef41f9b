#include "rehearsal.hpp"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "radiance/check/execute.hpp"
#include "radiance/check/json.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/plan.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/reference/catalog.hpp"

namespace nb = nanobind;

namespace radiance::python {
namespace {

// Come before a case line, to try it with other gaps.
constexpr std::string_view narrow_gaps_mark = "<";
constexpr std::string_view no_gaps_mark = "=";

Case case_of(std::string_view line) { return parse_case(find_op(case_op_name(line)), line); }

// With `keeps_gaps` they stay unmapped, but are too narrow for any offset to overflow.
Case brought_near(Case far, bool keeps_gaps) {
  if (far.settings.contains("slot_reach") && far.settings.at("slot_reach") != "0")
    far.settings["slot_reach"] = keeps_gaps ? "2^24" : "0";
  for (OperandPlan& operand : plan_case(far).operands) {
    if (!sparse_axis(operand.shape, operand.layout.strides(operand.shape))) continue;
    operand.layout.pitch = 0;
    operand.layout.pad = keeps_gaps ? least_unmapped_gap : 0;
    far.settings[(*far.op)[operand.operand].name + ".layout"] = operand.layout.text();
  }
  return far;
}

bool has_gaps(const Case& generated) { return brought_near(generated, false).settings != generated.settings; }

bool stop_on_ctrl_c() {
  in_python([] {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
  return false;
}

}  // namespace

Rehearsal::ForkingDevice::ForkingDevice(nb::object memory, nb::object prepare)
    : PythonDevice(std::move(memory), true), prepare_(std::move(prepare)) {}

pid_t Rehearsal::ForkingDevice::fork_worker() {
  const nb::gil_scoped_acquire gil;
  PyOS_BeforeFork();
  const pid_t process = fork();
  process == 0 ? PyOS_AfterFork_Child() : PyOS_AfterFork_Parent();
  return process;
}

void* Rehearsal::ForkingDevice::stream() {
  if (!kernels.empty()) return nullptr;
  // Never released, so that the worker is one Python thread throughout.
  PyGILState_Ensure();
  PyEval_SaveThread();
  in_python([&] { kernels = nb::cast<std::vector<PythonKernel>>(prepare_()); });
  return nullptr;
}

Rehearsal::Rehearsal(nb::object memory, nb::object prepare, Index workers, std::optional<double> timeout)
    : device_(std::move(memory), std::move(prepare)),
      workers_(
          std::in_place, device_, [this](const std::string& subject) { return serve(subject); },
          Isolation{workers, timeout, stop_on_ctrl_c}) {}

std::string Rehearsal::attempt(const std::vector<std::string>& subjects, double time_scale) {
  const std::string& first = subjects.at(0);
  for (const std::string& subject : subjects) {
    if (!started_.contains(subject))
      started_[subject] = workers_.value().submit(subject, subject == first ? time_scale : 1);
  }
  Verdict verdict = workers_.value().wait(started_.extract(first).mapped());
  if (verdict.is_wrong() && !is_hang(verdict) && touches_gaps(first))
    verdict = {.status = Status::declined, .notes = {"it touches the gaps between far rows or slots"}};
  return to_json(Result{.verdict = std::move(verdict)});
}

// A right torch function may copy a whole pool, which says nothing about its offsets.
bool Rehearsal::touches_gaps(const std::string& subject) {
  const auto crashes = [&](std::string_view mark) {
    return workers_.value().run(std::string(mark) + subject).is_wrong();
  };
  return !subject.starts_with(capture_mark) && has_gaps(case_of(subject)) && crashes(narrow_gaps_mark) &&
         !crashes(no_gaps_mark);
}

Verdict Rehearsal::serve(const std::string& subject) {
  const std::string rest = subject.substr(1);
  if (subject.starts_with(capture_mark))
    return survive(make_fixture(Call(find_op(device_.kernels.front().op), read_capture(rest))));
  if (subject.starts_with(narrow_gaps_mark) || subject.starts_with(no_gaps_mark))
    return survive(make_fixture(brought_near(case_of(rest), subject.starts_with(narrow_gaps_mark))));
  const Case generated = case_of(subject);
  // Narrow gaps come first, so that such a function ends before it has filled a copy of many GiB.
  if (has_gaps(generated)) {
    if (Verdict verdict = survive(make_fixture(brought_near(generated, true))); verdict.is_wrong()) return verdict;
  }
  return survive(make_fixture(generated));
}

Verdict Rehearsal::survive(const Fixture& fixture) {
  Verdict survived;
  for (const PythonKernel& kernel : device_.kernels) {
    try {
      Verdict verdict = rehearse_kernel(fixture, device_.bind(kernel), device_);
      if (verdict.status == Status::crashed && !is_usable(device_)) return verdict;
      std::ranges::move(verdict.notes, std::back_inserter(survived.notes));
    } catch (const Interruption&) {
      // As from pytest.skip. It takes effect in the caller's process.
      break;
    }
  }
  return survived;
}

}  // namespace radiance::python
