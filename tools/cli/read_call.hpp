#pragma once

#include "radiance/check/recorded.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {

inline Call read_call(const std::filesystem::path& path) { return recorded_call(read_capture(path)); }

}  // namespace radiance::cli
