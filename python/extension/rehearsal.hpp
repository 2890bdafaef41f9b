#pragma once

#include "python_device.hpp"
#include "radiance/check/workers.hpp"
#include "radiance/fixtures/fixture.hpp"

namespace radiance::python {

/// What is rehearsed is a case line, or this followed by the path of a capture.
inline constexpr std::string_view capture_mark = "@";

/// Tries Python kernels in forked workers, where a crash or a hang does no harm.
class Rehearsal {
 public:
  /// Each worker first calls `prepare`, which opens `memory` and gives the kernels.
  Rehearsal(nanobind::object memory, nanobind::object prepare, Index workers, std::optional<double> timeout);

  /// The result for the first subject, as JSON; the others are started. Call it without the GIL. The status is
  /// - crashed, if the kernel ended its process, hung or lost the GPU;
  /// - declined, if it may not be given a case with unmapped gaps;
  /// - else pass, with the notes of the verdict.
  std::string attempt(const std::vector<std::string>& subjects, double time_scale);
  /// Ends the workers.
  void close() { workers_.reset(); }

 private:
  class ForkingDevice final : public PythonDevice {
   public:
    ForkingDevice(nanobind::object memory, nanobind::object prepare);

    Index most_workers() const override { return 256; }
    pid_t fork_worker() override;
    /// A worker's first call of the device.
    void* stream() override;

    std::vector<PythonKernel> kernels;

   private:
    nanobind::object prepare_;
  };

  Verdict serve(const std::string& subject);
  Verdict survive(const Fixture& fixture);
  bool touches_gaps(const std::string& subject);

  ForkingDevice device_;
  std::optional<Workers> workers_;
  std::map<std::string, Workers::Ticket> started_;
};

}  // namespace radiance::python
