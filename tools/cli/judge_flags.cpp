#include "judge_flags.hpp"

#include <fmt/format.h>

#include "radiance/check/report.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {

void JudgeFlags::declare(const Command& command) {
  command.option("--recipe", recipe, "Accept only this arithmetic, such as plain or round-products+ties-away");
  command.option("--max-ulp", max_ulp, "Also fail an element this many ULPs past the correctly rounded value");
  command.option("--accept", accept,
                 "Let this pass too: coarse, a recipe, or either after OP: for one op. May be repeated");
}

JudgeOptions JudgeFlags::options(bool judges_files) const {
  for (const std::string& op : check_accepted(accept)) {
    if (!judges_files) find_op(op);
  }
  return {.recipe = recipe, .max_ulp = max_ulp, .accept = accept};
}

std::string JudgeFlags::words() const {
  std::string text = (recipe.empty() ? "" : " --recipe " + shell_word(recipe)) +
                     (max_ulp ? fmt::format(" --max-ulp {}", *max_ulp) : "");
  for (const std::string& entry : accept) text += " --accept " + shell_word(entry);
  return text;
}

}  // namespace radiance::cli
