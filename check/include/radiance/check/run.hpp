#pragma once

#include "radiance/check/execute.hpp"
#include "radiance/check/report.hpp"
#include "radiance/check/workers.hpp"
#include "radiance/fixtures/series.hpp"

namespace radiance {

struct RunOptions {
  Index cases = default_cases;
  /// Whether the default number of cases is followed by some for the pairs of classes that no pass has had.
  bool meets_every_pair = true;
  /// If set, no case is started after this long. Kernels that are run together each have their own.
  std::optional<double> seconds;
  std::uint64_t seed = 0;
  Shard shard;
  GenerateOptions generate;
  JudgeOptions judge;
  /// A kernel is not tried further after this many failures. The first of each kind is shrunk.
  Index failure_limit = 3;
  /// Whether failures are shrunk and diagnosed.
  bool shrink = true;
  /// Whether a kernel may touch the unmapped gaps between far rows or slots, as a torch function that copies a whole
  /// pool does. It then gets such a case without the gaps, and the report says so.
  bool excuses_gaps = false;
  /// What reruns case lines in order, once ` --case LINE` is appended for each.
  std::string rerun_command;
  /// Called with each case line, in the caller's process, before its verdict is awaited.
  std::function<void(const std::string&)> on_case;
  /// Called after each case, in order and in the caller's process.
  std::function<void(const Result&)> on_result;
  /// If it stops the run, the report holds the cases that were done.
  Isolation isolation;
};

/// How many of the generated cases fall to the shard.
Index shard_size(const RunOptions& options);

/// The narrowing that both allow. Throws an InputError if they leave a setting no value.
Narrowing intersect(const Op& op, const Narrowing& left, const Narrowing& right);

// These run kernels in worker processes, if the device allows. Unless a kernel remembers its earlier calls, their
// results do not depend on the number of workers.

/// Runs one case, and shrinks it if it fails.
Result run_case(const Case& generated, const Kernel& kernel, Device& device, const RunOptions& options = {});
/// Runs generated cases that keep to what the kernel serves. If it declines most, further ones are drawn.
Report run_kernel(const Kernel& kernel, Device& device, const RunOptions& options = {});
/// Runs two kernels of one op on cases that both serve. A case fails if their bits differ.
Report run_same_bits(const Kernel& left, const Kernel& right, Device& device, const RunOptions& options = {});

struct KernelRun {
  Kernel kernel;
  RunOptions options;
  std::optional<Kernel> twin;  ///< Compare bits with this kernel, instead of judging.
  std::vector<Case> only;      ///< Run these cases in order and in one process, instead of generated ones.

  /// As in Result::kernel.
  std::string name() const { return twin ? kernel.name + " against " + twin->name : kernel.name; }
};
/// The key in Result::meta of the case lines, one to a line, without which a failure does not show.
inline constexpr const char* earlier_cases = "earlier_cases";

/// One after another on the same workers, which the first run's `isolation` describes.
Report run_kernels(const std::vector<KernelRun>& runs, Device& device);

}  // namespace radiance
