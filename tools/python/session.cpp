#include "session.hpp"

#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::python {

Kernel Session::bind(const PythonKernel& kernel) const {
  return {.name = kernel.name,
          .op = kernel.op,
          .launch = [this, &kernel](const Launch& launch) { device_.launch(kernel.launch, launch); },
          .recipe = kernel.recipe,
          .serves = kernel.serves,
          .laws = kernel.laws};
}

std::string Session::run(const PythonKernel& kernel, const PythonKernel* baseline, RunOptions options,
                         const std::optional<std::string>& line, const std::function<void(Index, Index)>& progress) {
  Index done = 0;
  Index failed = 0;
  options.on_result = [&](const Result& result) {
    failed += result.verdict.is_wrong() ? 1 : 0;
    in_python([&] { progress(++done, failed); });
  };
  (void)baseline;
  if (!line) return to_json(run_kernel(bind(kernel), device_, options));
  const Result result = run_case(parse_case(find_op(kernel.op), *line), bind(kernel), device_, options);
  return to_json(Report{device_.description(), {result}});
}

std::string Session::replay(const PythonKernel& kernel, const std::vector<std::string>& paths) {
  Report report{device_.description()};
  for (const std::filesystem::path& path : find_captures(paths)) {
    Result result{kernel.op, kernel.name, path.string(), true};
    try {
      Capture capture = read_capture(path);
      if (capture.op != kernel.op) continue;
      result.verdict = try_kernel(make_fixture(Call(find_op(kernel.op), std::move(capture))), bind(kernel), device_);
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
  Capture capture = fixture.call.capture();
  std::string failure;
  try {
    capture = execute(fixture, bind(kernel), device_).call.capture();
  } catch (const std::runtime_error& error) {
    failure = error.what();
  }
  capture.meta = meta;
  capture.meta.insert({{"source", kernel.name}, {"device", device_.description()}, {"case", recorded.text()}});
  if (!failure.empty()) capture.meta["failure"] = failure;
  write_capture(capture, path, Existing::replace);
}

}  // namespace radiance::python
