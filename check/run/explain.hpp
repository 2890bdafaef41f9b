#pragma once

#include "attempts.hpp"

namespace radiance {

/// What shrinking keeps of a failure.
std::string kind_of(const Verdict& verdict);

/// Gives a failure a rerun that a fresh process has confirmed. If `shrinks`, it is shrunk and diagnosed too. Returns
/// the declarations that would have spared the kernel such cases.
std::vector<std::string> explain(Attempts& attempts, const Attempt& failure, const Narrowing& serves, bool shrinks,
                                 Result& result);

}  // namespace radiance
