#include "text_files.hpp"

#include <fmt/format.h>

#include <array>
#include <cstring>
#include <fstream>

#include "radiance/core/error.hpp"

namespace radiance::cli {

// Read in pieces, since a pipe has no size to ask for.
std::string read_text(const std::string& path, Index most_bytes) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  for (std::array<char, 1 << 16> piece{}; file && std::ssize(text) <= most_bytes;)
    text.append(piece.data(), file.read(piece.data(), piece.size()).gcount());
  if (std::ssize(text) > most_bytes) throw InputError(fmt::format("it is larger than {} MiB", most_bytes >> 20));
  if (!file.eof()) throw InputError(fmt::format("it cannot be read: {}", std::strerror(errno)));
  return text;
}

}  // namespace radiance::cli
