#pragma once

#include "radiance/check/verdict.hpp"
#include "radiance/fixtures/case.hpp"

namespace radiance {

/// Names plain causes of a failure, by changing one thing at a time and asking whether the case then `passes`.
/// `smallest` is what `failing` shrank to, and `finding` what was wrong with `failing`.
std::vector<std::string> diagnose(const Case& failing, const Finding& finding, const Case& smallest,
                                  const Verdict& verdict, const Narrowing& serves,
                                  const std::function<bool(const Case&)>& passes);

}  // namespace radiance
