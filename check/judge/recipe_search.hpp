// Finds the recipe that a call fits.
#pragma once

#include "comparator.hpp"
#include "radiance/check/judge.hpp"

namespace radiance {

struct Fit {
  Recipe recipe;
  std::unique_ptr<Comparator> comparator;
  std::vector<Finding> whole_tensor;  ///< What the tests over whole tensors found, where every element passed.

  bool holds() const { return comparator->wrong() == 0 && whole_tensor.empty(); }
};

/// The first allowed recipe that the call fits; failing that, the first of those that fewest elements miss.
Fit best_fit(const Call& call, const JudgeOptions& options);

/// Adds a note if a recipe that was not allowed would fit.
void explain_by_recipe(const Call& call, const Recipe& failed, const JudgeOptions& options, Verdict& verdict);

}  // namespace radiance
