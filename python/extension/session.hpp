#pragma once

#include "python_device.hpp"
#include "radiance/check/run.hpp"

namespace radiance::python {

/// Runs Python kernels on one torch device, in this process. Its methods are called without the GIL, and give reports
/// as JSON.
class Session {
 public:
  /// Takes the arguments of Rehearsal::attempt. If it gives a result, that stands, and the kernel is not run here.
  using Rehearse = std::function<std::optional<std::string>(const std::vector<std::string>&, double)>;

  Session(nanobind::object memory, bool has_pages, Rehearse rehearse)
      : device_(std::move(memory), has_pages), rehearse_(std::move(rehearse)) {}

  /// Runs one case line, or else generated cases. With a baseline, the kernel must match its bits instead of the
  /// reference. `progress` is told how many cases are done and how many failed.
  std::string run(const PythonKernel& kernel, const PythonKernel* baseline, RunOptions options,
                  const std::optional<std::string>& line, const std::function<void(Index, Index)>& progress);
  std::string replay(const PythonKernel& kernel, const std::vector<std::string>& paths);
  /// Saves one call as a capture. If the kernel raises or crashes, its outputs are as they were before.
  void record(const PythonKernel& kernel, const std::string& line, const std::string& path, const Settings& meta);

 private:
  std::optional<Verdict> rehearse(const std::vector<std::string>& subjects, double time_scale = 1) const;

  PythonDevice device_;
  Rehearse rehearse_;
};

}  // namespace radiance::python
