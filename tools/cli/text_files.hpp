#pragma once

#include <string>

#include "radiance/core/tensor.hpp"

namespace radiance::cli {

inline constexpr Index largest_report_bytes = Index{1} << 30;

/// Throws an InputError with the cause; the caller names the file.
std::string read_text(const std::string& path, Index most_bytes);

}  // namespace radiance::cli
