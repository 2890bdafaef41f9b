#include "radiance/golden/files.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "hdf5.hpp"
#include "radiance/core/error.hpp"

namespace radiance {

namespace fs = std::filesystem;

Capture read_capture(const fs::path& path) {
  if (!fs::is_regular_file(path)) throw InputError("there is no such file");
  return hdf5::read(path);
}

void write_capture(const Capture& capture, const fs::path& path, Existing existing) {
  write_atomically(path, existing, [&](const fs::path& temporary) { hdf5::write(capture, temporary); });
}

std::vector<fs::path> find_captures(const std::vector<std::string>& paths) {
  std::vector<fs::path> files;
  for (const std::string& path : paths) {
    if (!fs::is_directory(path)) {
      files.emplace_back(path);
      continue;
    }
    const auto first = std::ssize(files);
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path)) {
      if (entry.path().extension() == ".h5" || entry.path().extension() == ".hdf5") files.push_back(entry.path());
    }
    std::sort(files.begin() + first, files.end());
  }
  return files;
}

void write_atomically(const fs::path& path, Existing existing, const std::function<void(const fs::path&)>& write) {
  std::string temporary = (path.parent_path() / ("." + path.filename().string() + ".XXXXXX")).string();
  const int descriptor = mkstemp(temporary.data());
  if (descriptor < 0) throw InputError(fmt::format("cannot write {}: {}", path.string(), std::strerror(errno)));
  const std::shared_ptr<void> cleanup(nullptr, [&](void*) {
    close(descriptor);
    unlink(temporary.c_str());
  });
  write(temporary);
  // Unlike rename, link fails if the name is taken.
  const auto move = existing == Existing::replace ? rename : link;
  if (fsync(descriptor) != 0 || move(temporary.c_str(), path.c_str()) != 0) {
    throw InputError(fmt::format("cannot write {}: {}", path.string(), std::strerror(errno)));
  }
}

}  // namespace radiance
