// The weights that a recording stores once, for all the calls that use them.
#include <fmt/format.h>
#include <zlib.h>

#include <mutex>
#include <set>

#include "container.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/naming.hpp"

namespace radiance::golden {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view folder_name = "weights";
constexpr std::string_view extension = ".weight";

// A capture that is a link may have its weights beside the link or beside the file.
fs::path locate(const fs::path& capture, const std::string& hash) {
  const fs::path name = fs::path(folder_name) / (hash + std::string(extension));
  fs::path beside = capture.parent_path() / name;
  std::error_code ignored;
  if (fs::exists(beside, ignored) || !fs::is_symlink(capture, ignored)) return beside;
  return fs::canonical(capture, ignored).parent_path() / name;
}

// Thousands of calls name one file, so it is read through only once for as long as it is not written.
void check_contents(const fs::path& path, const Bytes& file, Index crc) {
  static std::mutex mutex;
  static std::set<std::tuple<std::string, fs::file_time_type, Index>> intact;
  std::error_code ignored;
  const std::tuple identity{fs::absolute(path, ignored).string(), fs::last_write_time(path, ignored), crc};
  if (const std::lock_guard lock(mutex); intact.contains(identity)) return;
  if (static_cast<Index>(crc32_z(0, reinterpret_cast<const Bytef*>(file.data), file.size)) != crc)
    throw InputError("it was altered: its CRC-32 is not the recorded one");
  const std::lock_guard lock(mutex);
  intact.insert(identity);
}

}  // namespace

StoredTensor read_weight(const fs::path& capture, const std::string& key, const SharedWeight& weight) {
  // Nothing but a hash ever becomes part of a path.
  if (weight.sha256.size() != 64 || weight.sha256.find_first_not_of("0123456789abcdef") != std::string::npos)
    throw InputError(fmt::format("the sha256 of {} must be 64 lower-case hexadecimal digits", key));
  const std::optional<Format> format = parse_format(weight.dtype);
  if (!format) throw InputError(fmt::format("{} has the unknown dtype '{}'", key, weight.dtype));
  const std::uint64_t bytes = checked_bytes(weight.shape, info(*format).bytes, key);
  const fs::path path = locate(capture, weight.sha256);
  return naming(fmt::format("{} is stored in {}", key, path.string()), [&] {
    const Bytes file = map_file(path);
    if (file.size != bytes) throw InputError(fmt::format("it was altered: it has {} bytes, not {}", file.size, bytes));
    check_contents(path, file, weight.crc32);
    return StoredTensor{StoredType::of(*format), weight.shape, file};
  });
}

bool is_weight_file(const fs::path& path) { return path.extension() == extension; }

}  // namespace radiance::golden
