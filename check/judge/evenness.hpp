#pragma once

#include "trials.hpp"

namespace radiance {

/// Whether some elements use much of the bounds of `coarse` while most of their output uses next to none. Steps of 16
/// bits touch every element alike, and a wrong index only some.
bool has_uneven_errors(const Trials& trials, const Fit& failed, const Recipe& coarse);

}  // namespace radiance
