#include "judge_flags.hpp"

#include <fmt/core.h>

#include "radiance/check/report.hpp"

namespace radiance::cli {

void JudgeFlags::declare(const Command& command) {
  command.option("--recipe", recipe, "Accept only this arithmetic, such as plain or round-products+ties-away");
  command.option("--max-ulp", max_ulp, "Also fail an element this many ULPs past the correctly rounded value");
}

std::string JudgeFlags::words() const {
  return (recipe.empty() ? "" : " --recipe " + shell_word(recipe)) +
         (max_ulp ? fmt::format(" --max-ulp {}", *max_ulp) : "");
}

}  // namespace radiance::cli
