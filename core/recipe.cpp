#include "radiance/core/recipe.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "radiance/core/call.hpp"
#include "radiance/core/error.hpp"

namespace radiance {

Recipe Recipe::with(std::string_view step) const {
  Recipe result = *this;
  if (!step.empty() && !has(step)) result.steps.emplace_back(step);
  return result;
}

Rounding Recipe::rounding() const {
  if (has(step::truncate)) return Rounding::toward_zero;
  return has(step::ties_away) ? Rounding::ties_away : Rounding::nearest_even;
}

std::string Recipe::text() const { return steps.empty() ? "plain" : join(steps, "+"); }

const std::vector<StepSpec>& common_steps() {
  static const std::vector<StepSpec> steps{
      {std::string(step::ties_away), "ties are rounded away from zero"},
      {std::string(step::truncate), "the output is truncated, not rounded"},
      {std::string(step::flush_f16), "subnormal f16 inputs may be read as zero, as on CDNA2 matrix units",
       [](const Call& call) {
         return std::ranges::any_of(call.capture().inputs,
                                    [](const auto& input) { return input.second.format == Format::f16; });
       }},
      {std::string(step::rdna3), "dot products are inexact even on integers, as on RDNA3 matrix units"},
      {std::string(step::tanh_sigmoid), "a sigmoid is (tanh(x / 2) + 1) / 2 in f32, which is accepted by default"},
  };
  return steps;
}

Recipe parse_recipe(const Op& op, std::string_view text) {
  std::vector<std::string> known{"plain"};
  for (const auto* steps : {&op.steps, &common_steps()}) {
    for (const StepSpec& step : *steps) known.push_back(step.name);
  }
  Recipe recipe;
  for (const std::string& step : split(text, "+, ")) {
    if (!contains(known, step)) {
      throw InputError(fmt::format("{} has no recipe step '{}'; it has {}", op.name, step, join(known, ", ")));
    }
    if (step != "plain") recipe = recipe.with(step);
  }
  return recipe;
}

}  // namespace radiance
