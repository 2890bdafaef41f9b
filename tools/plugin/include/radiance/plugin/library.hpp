#pragma once

#include <string>
#include <vector>

namespace radiance {

/// Loads a shared library for good. Throws an InputError that names the cause.
void* open_library(const std::string& path);
/// Adds the library's ops to the catalogue, once, and gives their names.
std::vector<std::string> add_ops_of(void* library);

}  // namespace radiance
