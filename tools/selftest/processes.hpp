#pragma once

#include <functional>
#include <optional>
#include <string>

#include "radiance/core/tensor.hpp"

namespace radiance::selftest {

struct Answer {
  std::optional<std::string> text;  ///< None if the process died or threw.
  double seconds;                   ///< Of processor time.
};

/// Runs `work(0)` to `work(count - 1)`, each in a forked process with one thread, and `jobs` at a time.
void in_processes(Index count, Index jobs, const std::function<std::string(Index)>& work,
                  const std::function<void(Index, const Answer&)>& take);

}  // namespace radiance::selftest
