// Applies the guard of radiance/golden/destination.hpp to a command line.
#pragma once

#include "radiance/golden/destination.hpp"

namespace radiance::cli {

/// Checks every report and --save path among the program's arguments, and removes the old reports. It goes before
/// parsing, which can fail.
void prepare_reports(const std::vector<std::string>& arguments);

/// For a command with --force. Each of `inputs` may be written as [NAME=]FILE[:KEY].
Existing prepare_capture(const std::filesystem::path& path, bool force, const std::vector<std::string>& inputs);

}  // namespace radiance::cli
