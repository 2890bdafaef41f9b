// Shows why values miss their bounds, by judging them again under other assumptions.
#pragma once

#include "trials.hpp"

namespace radiance {

/// Adds a note of the cause, and makes the verdict coarse if the cause is 16-bit arithmetic.
void find_cause(Trials& trials, const Fit& failed, Verdict& verdict);

/// Whether arithmetic alone could have caused every finding.
bool is_only_numeric(const Verdict& verdict);

}  // namespace radiance
