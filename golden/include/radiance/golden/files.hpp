#pragma once

#include <filesystem>
#include <functional>

#include "radiance/core/capture.hpp"

namespace radiance {

inline constexpr Index capture_format_version = 1;

/// Throws an InputError that names the cause; the caller names the file.
Capture read_capture(const std::filesystem::path& path);

enum class Existing : std::uint8_t { refuse, replace };

/// Writes HDF5, atomically.
void write_capture(const Capture& capture, const std::filesystem::path& path, Existing existing = Existing::refuse);

/// The paths themselves, with each folder replaced by the captures below it, in order.
std::vector<std::filesystem::path> find_captures(const std::vector<std::string>& paths);

/// Lets `write` fill a temporary file beside `path`, then moves it into place.
void write_atomically(const std::filesystem::path& path, Existing existing,
                      const std::function<void(const std::filesystem::path&)>& write);

}  // namespace radiance
