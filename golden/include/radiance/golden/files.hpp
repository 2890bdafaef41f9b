// Captures and loose tensors on disk. Everything here is thread-safe. A reader throws an InputError that names the
// cause, and the caller names the file. Uncompressed tensors are private mappings of the file, at any alignment.
#pragma once

#include <filesystem>
#include <functional>
#include <set>

#include "radiance/core/capture.hpp"

namespace radiance {

/// Version 2 adds a graph and shared weights. Weights are written into the capture, so one without a graph is written
/// as version 1, which every release reads.
inline Index format_version_of(const Capture& capture) { return capture.graph ? 2 : 1; }

/// Reads HDF5 or safetensors, whatever the file is named.
Capture read_capture(const std::filesystem::path& path);
/// Whether the file opens and names an op.
bool is_capture(const std::filesystem::path& path);

/// Every tensor of an HDF5, safetensors, npz or npy file, by key. That of an npy file has the key "".
Tensors read_tensors(const std::filesystem::path& path);
/// One tensor: `FILE[:KEY][:DTYPE]`, or `FILE:DTYPE:SHAPE` for raw bytes, as in "dump.bin:bf16:4x128". Without a key,
/// the file's only tensor, or else the first of `likely_keys` that it has.
Tensor read_tensor(std::string_view spec, const std::vector<std::string>& likely_keys = {});

enum class Existing : std::uint8_t { refuse, replace };
/// A recording can hold prompts and weights, so only its owner may read it. A fixture is compressed and for sharing.
enum class Purpose : std::uint8_t { recording, fixture };

/// Writes atomically: safetensors if the name ends so, else HDF5.
void write_capture(const Capture& capture, const std::filesystem::path& path, Existing existing = Existing::refuse,
                   Purpose purpose = Purpose::recording);

struct CaptureListing {
  std::vector<std::filesystem::path> files;
  /// What a recording says that it lacks, folders without captures, and each tensor file that was passed over.
  std::vector<std::string> notes;
  bool is_cut_short = false;
  /// As in a Report.
  std::optional<std::map<std::string, Index>> not_seen;
  std::set<Index> layers;

  /// Adds all but the files to a Report. Of two recordings that are compared, the larger count stays.
  void tell(auto& report) const {
    report.notes.insert(report.notes.end(), notes.begin(), notes.end());
    report.is_cut_short = report.is_cut_short || is_cut_short;
    report.layers.insert(layers.begin(), layers.end());
    if (!not_seen) return;
    auto& counts = report.not_seen ? *report.not_seen : report.not_seen.emplace();
    for (const auto& [name, count] : *not_seen) counts[name] = std::max(counts[name], count);
  }
};

/// The paths themselves, with each folder replaced by the .h5, .hdf5, .hdf and .safetensors files below it, through
/// links too. These come in natural order (step 9 before step 10), without hidden files and folders.
CaptureListing list_captures(const std::vector<std::string>& paths);
inline std::vector<std::filesystem::path> find_captures(const std::vector<std::string>& paths) {
  return list_captures(paths).files;
}

/// Lets `write` fill a hidden temporary file beside `path`, then moves it into place. A signal that can be
/// caught leaves neither file.
void write_atomically(const std::filesystem::path& path, Existing existing,
                      const std::function<void(const std::filesystem::path&)>& write,
                      Purpose purpose = Purpose::recording);

}  // namespace radiance
