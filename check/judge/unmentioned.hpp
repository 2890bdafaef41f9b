#pragma once

#include "comparator.hpp"

namespace radiance {

/// What no reference mentions: pad rows follow their policy, and unselected slots keep their bits.
void check_unmentioned(const Call& call, Operand operand, Comparator& comparator, Verdict& verdict);

}  // namespace radiance
