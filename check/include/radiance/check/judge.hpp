#pragma once

#include "radiance/check/verdict.hpp"
#include "radiance/core/call.hpp"

namespace radiance {

struct JudgeOptions {
  /// If empty, the call passes when all of it fits one of the op's known recipes.
  std::string recipe;
  /// A step that the hardware adds to every recipe.
  std::string profile;
  /// A plain limit on top of the derived bounds.
  std::optional<Index> max_ulp;
  /// Whether to look for the cause of a failure that cannot be coarse.
  bool explain = true;
  /// Whether to fill in each output's heat map and histogram, which takes a further pass.
  bool detail = false;
  /// Whether f32 may settle the outputs that it proves accepted. That changes no verdict, only the time it takes.
  bool first_passes = true;
  /// What passes too: "coarse" or a recipe, either of them perhaps after "OP:".
  std::vector<std::string> accept;
};

/// Throws an InputError for an entry that means nothing. Returns the ops named that are not in the catalogue, which
/// may yet be traced functions.
std::vector<std::string> check_accepted(const std::vector<std::string>& accept);

/// Judges a call's outputs against the reference. The verdict does not depend on the thread count.
Verdict judge(const Call& call, const JudgeOptions& options = {});

/// Names an element by its op's axes: "sequence 2, token 5 (row 17), channel 31".
std::string describe_place(const Call& call, Operand operand, const Shape& index);

}  // namespace radiance
