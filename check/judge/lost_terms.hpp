#pragma once

#include "trials.hpp"

namespace radiance {

/// A norm that loses terms scales each row by a factor that follows from their squares, and rounding does not. Gives
/// the columns whose squares explain the rows' gains in `output`, if some do.
std::optional<Span> terms_lost_by_a_norm(const Trials& trials, const Recipe& recipe, Operand output);

}  // namespace radiance
