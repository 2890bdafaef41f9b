// Finds the recipe that a call fits.
#pragma once

#include "trials.hpp"

namespace radiance {

/// The common steps and the op's own, but for those that can change nothing in this call.
std::vector<StepSpec> steps_that_matter(const Call& call);
/// The op's mainstream recipes, with ties to even.
std::vector<Recipe> known_recipes(const Call& call, std::string_view profile);
/// The pinned recipe or else the known ones, and each of those with each recipe that is accepted on top.
std::vector<Recipe> allowed_recipes(const Call& call, const JudgeOptions& options);

/// The first of `recipes` that holds, or that shows a truncated output. With `are_open`, each stands for either tie
/// rule and either form of the sigmoid. `failed` is not tried again.
std::optional<Fit> first_fit(Trials& trials, const std::vector<Recipe>& recipes, bool are_open,
                             const Fit* failed = nullptr);

/// The first allowed recipe that the call fits; failing that, the first of those that fewest elements miss.
Fit best_fit(Trials& trials);

}  // namespace radiance
