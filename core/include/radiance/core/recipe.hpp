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
inline constexpr std::string_view tanh_sigmoid = "tanh-sigmoid";
/// Every step may lose what 16 bits do. The judge adds it itself, so it is not among the steps that a recipe can name.
inline constexpr std::string_view coarse = "coarse";
}  // namespace step
const std::vector<StepSpec>& common_steps();

/// Throws an InputError that lists the op's steps.
Recipe parse_recipe(const Op& op, std::string_view text);

}  // namespace radiance
