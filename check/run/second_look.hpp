#pragma once

#include "attempts.hpp"

namespace radiance {

/// One call may not tell 16-bit arithmetic from a small fault: a wrong index can fetch nearly the right value, and
/// extreme values can make a rounding look like a gain. So such a case is tried on other values, which are ordinary
/// ones if `are_values_open`. If those overrule it, one of them is returned in its place.
Attempt with_second_look(Attempts& attempts, Attempt first, bool are_values_open);

}  // namespace radiance
