#pragma once

#include "command.hpp"
#include "radiance/check/judge.hpp"

namespace radiance::cli {

struct JudgeFlags {
  std::string recipe;
  std::optional<Index> max_ulp;
  std::vector<std::string> accept;

  void declare(const Command& command);
  /// Throws an InputError for an op that is not in the catalogue, unless files are judged, which may be of traced
  /// functions.
  JudgeOptions options(bool judges_files = false) const;
  /// The flags as they would be typed, each with a space before it.
  std::string words() const;
};

}  // namespace radiance::cli
