#pragma once

#include "radiance/core/call.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {

inline Call read_call(const std::filesystem::path& path) {
  Capture capture = read_capture(path);
  const Op& op = find_op(capture.op);
  return {op, std::move(capture)};
}

}  // namespace radiance::cli
