#pragma once

#include "python_device.hpp"
#include "radiance/check/run.hpp"

namespace radiance::python {

/// A kernel whose launch is a Python function of (operands, params, case line).
struct PythonKernel {
  std::string name;
  std::string op;
  nanobind::object launch;
  std::string recipe;
  Narrowing serves;
  std::vector<std::string> laws;
};

/// Runs Python kernels on one torch device. Its methods are called without the GIL, and give reports as JSON.
class Session {
 public:
  explicit Session(nanobind::object memory) : device_(std::move(memory)) {}

  /// Runs one case line, or else generated cases. With a baseline, the kernel must match its bits instead of the
  /// reference. `progress` is told how many cases are done and how many failed.
  std::string run(const PythonKernel& kernel, const PythonKernel* baseline, RunOptions options,
                  const std::optional<std::string>& line, const std::function<void(Index, Index)>& progress);
  std::string replay(const PythonKernel& kernel, const std::vector<std::string>& paths);
  /// Saves one call as a capture. If the kernel raises, the capture has no outputs.
  void record(const PythonKernel& kernel, const std::string& line, const std::string& path, const Settings& meta);

 private:
  Kernel bind(const PythonKernel& kernel) const;

  PythonDevice device_;
};

}  // namespace radiance::python
