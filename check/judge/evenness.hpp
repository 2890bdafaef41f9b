#pragma once

#include "trials.hpp"

namespace radiance {

/// Whether some elements use far more of the bounds of `coarse` than most of their output does. Steps of 16
/// bits touch every element alike, and a wrong index only some.
bool has_uneven_errors(const Trials& trials, const Fit& failed, const Recipe& coarse);

}  // namespace radiance
