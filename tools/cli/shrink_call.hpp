#pragma once

#include "radiance/check/judge.hpp"

namespace radiance::cli {

struct ShrunkCall {
  Call call;
  Verdict verdict;
  /// What was kept of each axis, and which tensors now hold the reference's values. Empty if nothing was cut.
  std::string description;
};

/// Cuts a recorded call down to a size that suits git. A pass stays a pass, and a failure keeps its first finding.
ShrunkCall shrink_call(const Call& call, const Verdict& verdict, JudgeOptions options);

/// "value in out": what stays the same while a failure is shrunk.
std::string signature(const Finding& finding);
const Finding* find_signature(const Verdict& verdict, std::string_view wanted);

}  // namespace radiance::cli
