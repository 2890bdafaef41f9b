#include "radiance/golden/destination.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "formats/container.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/naming.hpp"

namespace radiance {

namespace fs = std::filesystem;
using namespace golden;

namespace {

[[noreturn]] void refuse(const fs::path& path, std::string_view loss) {
  throw InputError(fmt::format("writing to {} would overwrite {}; name another file", path.string(), loss));
}

// Nothing that is there is lost by writing. /dev/stdout is a link to whichever file the shell has opened.
bool is_stream(const fs::path& path) {
  std::error_code absent;
  return contains({"/dev/stdout", "/dev/stderr"}, path.string()) ||
         contains({"/dev/fd", "/proc/self/fd"}, path.parent_path().string()) || fs::is_other(path, absent);
}

// Control characters, or a byte that continues a UTF-8 character where none has begun or is missing where one has.
bool is_binary(std::string_view text) {
  unsigned char before = ' ';
  for (const unsigned char byte : text.substr(0, 1 << 16)) {
    const bool continues = (byte & 0xc0) == 0x80;
    if (byte < ' ' && std::isspace(byte) == 0 && byte != '\x1b') return true;
    if (continues ? before < 0x80 : before >= 0xc0) return true;
    before = byte;
  }
  return false;
}

Bytes contents(const fs::path& path) {
  return naming("cannot tell what " + path.string() + " holds", [&] { return map_file(path); });
}

// Returns whether a file is there.
bool check_place(const fs::path& path, const std::vector<fs::path>& inputs) {
  std::error_code error;
  if (fs::is_directory(path, error)) throw InputError(fmt::format("cannot write {}: it is a folder", path.string()));
  const fs::file_status status = fs::symlink_status(path, error);
  if (fs::is_symlink(status)) refuse(path, "the target of a link, " + fs::read_symlink(path).string());
  if (std::ranges::any_of(inputs, [&](const fs::path& input) { return fs::equivalent(path, input, error); }))
    refuse(path, "an input of this command");
  if (fs::exists(status)) return true;
  const Descriptor trial(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), "write " + path.string());
  unlink(path.c_str());
  return false;
}

// Other text stays until there is a report to take its place.
void remove_old_report(const fs::path& path) {
  if (path == "-" || is_stream(path) || !fs::exists(path)) return;
  const Bytes old = contents(path);
  if (!old.text().starts_with('{') && !old.text().starts_with('<')) return;
  // A file that is mounted into a container can only be emptied.
  if (unlink(path.c_str()) != 0 && truncate(path.c_str(), 0) != 0) throw_system_error("remove " + path.string());
}

}  // namespace

void check_text_destination(const fs::path& path, const std::vector<fs::path>& inputs) {
  if (path.empty() || path == "-" || is_stream(path) || !check_place(path, inputs)) return;
  const Bytes file = contents(path);
  if (has_tensor_name(path) || has_tensor_signature(file.text())) refuse(path, "a tensor file");
  if (is_binary(file.text())) refuse(path, "a tensor file or other binary data");
  if (access(path.c_str(), W_OK) != 0) throw_system_error("write " + path.string());
}

void check_capture_destination(const fs::path& path, Existing existing, const std::vector<fs::path>& inputs) {
  if (is_stream(path)) throw InputError(fmt::format("cannot write {}: a capture needs a regular file", path.string()));
  if (check_place(path, inputs) && existing == Existing::refuse)
    throw InputError(fmt::format("{} exists already", path.string()));
}

void clear_reports(const std::vector<fs::path>& reports, const std::vector<fs::path>& inputs) {
  std::vector<std::string> refusals, places;
  for (const fs::path& path : reports) {
    if (path.empty()) continue;
    try {
      check_text_destination(path, inputs);
      remove_old_report(path);
      const std::string place = path == "-" || path == "/dev/stdout" ? "standard output"
                                : is_stream(path)                    ? path.string()
                                                  : fs::weakly_canonical(fs::absolute(path)).string();
      if (contains(places, place) && place != "/dev/null") refusals.push_back("two reports cannot both go to " + place);
      places.push_back(place);
    } catch (const InputError& error) {
      refusals.emplace_back(error.what());
    }
  }
  if (!refusals.empty()) throw InputError(refusals.front());
}

void write_text(const fs::path& path, std::string_view text) {
  const auto put = [&](std::FILE* file) {
    return std::fwrite(text.data(), 1, text.size(), file) == text.size() && std::fflush(file) == 0;
  };
  if (path == "-") {
    if (!put(stdout)) throw_system_error("write to standard output");
    return;
  }
  check_text_destination(path);
  const bool is_file = !is_stream(path);
  // Any other name of the old file keeps the old text.
  if (is_file && fs::exists(path) && fs::hard_link_count(path) > 1) unlink(path.c_str());
  std::FILE* const file = std::fopen(path.c_str(), is_file ? "we" : "ae");
  if (file == nullptr) throw_system_error("write " + path.string());
  const bool is_whole = put(file);
  if (std::fclose(file) == 0 && is_whole) return;
  const int cause = errno;
  if (is_file) unlink(path.c_str());
  errno = cause;
  throw_system_error("write " + path.string());
}

}  // namespace radiance
