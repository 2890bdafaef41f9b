#pragma once

#include "radiance/check/execute.hpp"
#include "radiance/check/report.hpp"
#include "radiance/check/workers.hpp"
#include "radiance/fixtures/generate.hpp"

namespace radiance {

struct RunOptions {
  Index cases = 100;
  std::uint64_t seed = 0;
  Shard shard;
  GenerateOptions generate;
  JudgeOptions judge;
  /// A kernel is not tried further after this many failures. The first of each kind is shrunk.
  Index failure_limit = 3;
  /// Whether failures are shrunk and diagnosed.
  bool shrink = true;
  /// What reruns a case line, once ` --case LINE` is appended.
  std::string rerun_command;
  /// Called after each case, in order and in the caller's process.
  std::function<void(const Result&)> on_result;
  /// If it stops the run, the report holds the cases that were done.
  Isolation isolation;
};

/// Of a request that a run gives to Isolation::rehearse.
std::string case_line_of(const std::string& request);

/// The narrowing that both allow. Throws an InputError if they leave a setting no value.
Narrowing intersect(const Op& op, const Narrowing& left, const Narrowing& right);

// These run kernels in worker processes, if the device allows. Their results do not depend on the number of workers.

/// Runs one case, and shrinks it if it fails.
Result run_case(const Case& generated, const Kernel& kernel, Device& device, const RunOptions& options = {});
/// Runs generated cases that keep to what the kernel serves.
Report run_kernel(const Kernel& kernel, Device& device, const RunOptions& options = {});
/// Runs two kernels of one op on cases that both serve. A case fails if their bits differ.
Report run_same_bits(const Kernel& left, const Kernel& right, Device& device, const RunOptions& options = {});

struct KernelRun {
  Kernel kernel;
  RunOptions options;
  std::optional<Kernel> twin;  ///< Compare bits with this kernel, instead of judging.
  std::optional<Case> only;    ///< Run this case, instead of generated ones.
};
/// One after another on the same workers, which the first run's `isolation` describes.
Report run_kernels(const std::vector<KernelRun>& runs, Device& device);

}  // namespace radiance
