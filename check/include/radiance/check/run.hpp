#pragma once

#include "radiance/check/execute.hpp"
#include "radiance/check/report.hpp"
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
  bool shrink = true;
  /// What reruns a case line, once ` --case LINE` is appended.
  std::string rerun_command;
  /// Called after each case.
  std::function<void(const Result&)> on_result;
};

/// The narrowing that both allow. Throws an InputError if they leave a setting no value.
Narrowing intersect(const Op& op, const Narrowing& left, const Narrowing& right);

/// Runs one case, and shrinks it if it fails.
Result run_case(const Case& generated, const Kernel& kernel, Device& device, const RunOptions& options = {});
/// Runs generated cases that keep to what the kernel serves.
Report run_kernel(const Kernel& kernel, Device& device, const RunOptions& options = {});

}  // namespace radiance
