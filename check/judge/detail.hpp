#pragma once

#include "radiance/check/verdict.hpp"
#include "radiance/core/call.hpp"
#include "radiance/core/recipe.hpp"

namespace radiance {

/// Fills in the heat map and the ULP histogram of each of the verdict's outputs.
void add_detail(const Call& call, const Recipe& recipe, Verdict& verdict);

}  // namespace radiance
