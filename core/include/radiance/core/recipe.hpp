#pragma once

#include "radiance/core/op.hpp"

namespace radiance {

/// The arithmetic that a kernel admits to: a set of steps, written "round-products+ties-away", or "plain" for none.
struct Recipe {
  std::vector<std::string> steps;

  bool has(std::string_view step) const { return contains(steps, step); }
  Recipe with(std::string_view step) const;
  Rounding rounding() const;
  std::string text() const;
};

/// Steps that every op has.
namespace step {
inline constexpr std::string_view ties_away = "ties-away";
inline constexpr std::string_view truncate = "truncate";
inline constexpr std::string_view flush_f16 = "flush-f16";
inline constexpr std::string_view rdna3 = "rdna3";
}  // namespace step
const std::vector<StepSpec>& common_steps();

/// Throws an InputError that lists the op's steps.
Recipe parse_recipe(const Op& op, std::string_view text);

}  // namespace radiance
