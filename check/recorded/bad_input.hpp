// Signs that a call's inputs were bad before its kernel ran.
#pragma once

#include "radiance/check/verdict.hpp"
#include "radiance/core/call.hpp"

namespace radiance {

/// Names the first NaN or infinity among the inputs that the kernel had to read. Empty if there is none.
std::string non_finite_input(const Call& call);

/// A few bytes around the worst element of a wrong output. They survive being split, reshaped and gathered, so a later
/// call that holds them was fed that output.
struct Trace {
  std::string operand;
  std::string bytes;
};

std::vector<Trace> traces_of(const Call& call, const Verdict& verdict);
/// The name of an input that holds the trace, if any does.
std::optional<std::string> input_holding(const Call& call, const Trace& trace);

}  // namespace radiance
