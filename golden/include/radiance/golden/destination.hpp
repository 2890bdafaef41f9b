// The one guard for every path that a report or a save is written to. Call it before the work. Each function throws an
// InputError that names the path and the cause. `inputs` are the files that the command reads, and need not exist.
#pragma once

#include "radiance/golden/files.hpp"

namespace radiance {

/// For text. Refuses a tensor file (by name or content), any other binary file, a link, one of `inputs`, and a path
/// that cannot be written. Devices and pipes pass, and so do "-" and "". Changes nothing.
void check_text_destination(const std::filesystem::path& path, const std::vector<std::filesystem::path>& inputs = {});

/// For a capture. Refuses whatever exists; with Existing::replace, only a link, a device or one of `inputs`.
void check_capture_destination(const std::filesystem::path& path, Existing existing = Existing::refuse,
                               const std::vector<std::filesystem::path>& inputs = {});

/// Checks each path as text, and that no two are one file. Removes the old report from every path that passes, even if
/// another is refused, so that a start that fails leaves nothing green. Call it before anything else can fail, even
/// before the rest of the command line is parsed.
void clear_reports(const std::vector<std::filesystem::path>& reports,
                   const std::vector<std::filesystem::path>& inputs = {});

/// Checks the path again and writes all of the text, or leaves no file. "-" is standard output.
void write_text(const std::filesystem::path& path, std::string_view text);

}  // namespace radiance
