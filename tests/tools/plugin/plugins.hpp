#pragma once

#include "support.hpp"

namespace radiance::test {

/// A plug-in that CMakeLists.txt builds.
inline std::filesystem::path plugin(const std::string& name) {
  return radiance_diff_path().parent_path().parent_path() / "tests/tools/plugin" / (name + ".so");
}

}  // namespace radiance::test
