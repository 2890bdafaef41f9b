#include "session.hpp"

#include <algorithm>

#include "radiance/check/json.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/reference/catalog.hpp"
#include "rehearsal.hpp"

namespace radiance::python {
namespace {

// Generated cases keep to what a kernel serves, but case lines and captures come from anywhere.
std::optional<Verdict> refuse(const PythonKernel& kernel, const Settings& settings) {
  for (const auto& [name, value] : settings) {
    const std::vector<std::string>* served = allowed_values(kernel.serves, name);
    if (served == nullptr || contains(*served, value)) continue;
    return Verdict{.status = Status::declined,
                   .notes = {name + " is " + value + ", and the kernel serves " + join(*served, ", ")}};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Verdict> Session::rehearse(const std::vector<std::string>& subjects, double time_scale) const {
  const std::optional<std::string> result = rehearse_(subjects, time_scale);
  return result ? std::optional(result_from_json(*result).verdict) : std::nullopt;
}

std::string Session::run(const PythonKernel& kernel, const PythonKernel* baseline, RunOptions options,
                         const std::optional<std::string>& line, const std::function<void(Index, Index)>& progress) {
  Index done = 0;
  Index failed = 0;
  options.on_result = [&](const Result& result) {
    failed += result.verdict.is_wrong() ? 1 : 0;
    in_python([&] { progress(++done, failed); });
  };
  options.isolation.rehearse = [&](std::vector<std::string> requests, double time_scale) {
    std::ranges::transform(requests, requests.begin(), case_line_of);
    return rehearse(requests, time_scale);
  };
  KernelRun run{device_.bind(kernel), std::move(options)};
  if (baseline != nullptr) run.twin = device_.bind(*baseline);
  if (line) {
    run.only = parse_case(find_op(kernel.op), *line);
    if (const std::optional<Verdict> refusal = refuse(kernel, run.only->settings))
      return to_json(Report{device_.description(), {{kernel.op, kernel.name, run.only->text(), false, *refusal}}});
  }
  return to_json(run_kernels({run}, device_));
}

std::string Session::replay(const PythonKernel& kernel, const std::vector<std::string>& paths) {
  Report report{device_.description()};
  for (const std::filesystem::path& path : find_captures(paths)) {
    Result result{kernel.op, kernel.name, path.string(), true};
    try {
      Capture capture = read_capture(path);
      if (capture.op != kernel.op) continue;
      result.meta = capture.meta;
      const Call call(find_op(kernel.op), std::move(capture));
      Settings conventions = call.capture().params;
      // A recorded number is what "auto" stood for, so it cannot be matched as a word.
      std::erase_if(conventions,
                    [&](const auto& param) { return call.op().find_param(param.first)->automatic != nullptr; });
      std::optional<Verdict> verdict = refuse(kernel, conventions);
      if (!verdict) verdict = rehearse({std::string(capture_mark) + path.string()});
      result.verdict = verdict ? *verdict : try_kernel(make_fixture(call), device_.bind(kernel), device_);
    } catch (const InputError& error) {
      result.verdict = {.status = Status::unreadable, .notes = {error.what()}};
    }
    report.results.push_back(std::move(result));
  }
  return to_json(report);
}

void Session::record(const PythonKernel& kernel, const std::string& line, const std::string& path,
                     const Settings& meta) {
  const Case recorded = parse_case(find_op(kernel.op), line);
  const Fixture fixture = make_fixture(recorded);
  const std::optional<Verdict> mishap = rehearse({recorded.text()});
  const Trial trial = mishap ? Trial{*mishap} : run_trial(fixture, device_.bind(kernel), device_, {.explain = false});
  if (trial.verdict.status == Status::declined) throw Decline(trial.verdict.notes.front());
  Capture capture = trial.call.value_or(fixture.call).capture();
  capture.meta = meta;
  capture.meta.insert({{"source", kernel.name}, {"device", device_.description()}, {"case", recorded.text()}});
  write_capture(capture, path, Existing::replace);
}

}  // namespace radiance::python
