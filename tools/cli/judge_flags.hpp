#pragma once

#include "command.hpp"
#include "radiance/check/judge.hpp"

namespace radiance::cli {

struct JudgeFlags {
  std::string recipe;
  std::optional<Index> max_ulp;

  void declare(const Command& command);
  JudgeOptions options() const { return {.recipe = recipe, .max_ulp = max_ulp}; }
  /// The flags as they would be typed, each with a space before it.
  std::string words() const;
};

}  // namespace radiance::cli
