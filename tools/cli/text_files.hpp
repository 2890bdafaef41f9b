#pragma once

#include <string>

#include "radiance/core/tensor.hpp"

namespace radiance::cli {

/// Throws an InputError with the cause; the caller names the file.
std::string read_text(const std::string& path, Index most_bytes);
/// "-" is standard output. Throws an InputError that names the file.
void write_text(const std::string& path, const std::string& text);

}  // namespace radiance::cli
