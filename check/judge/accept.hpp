// What JudgeOptions::accept means for one op.
#pragma once

#include "radiance/core/recipe.hpp"

namespace radiance {

bool accepts_coarse(const Op& op, const std::vector<std::string>& accept);
/// A recipe that names no op counts for those that have its steps.
std::vector<Recipe> accepted_recipes(const Op& op, const std::vector<std::string>& accept);

}  // namespace radiance
