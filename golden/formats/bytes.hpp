// Bounds-checked access to the bytes of a file.
#pragma once

#include <unistd.h>

#include <filesystem>

#include "radiance/core/tensor.hpp"

namespace radiance::golden {

/// A range of memory, and whatever keeps it alive.
struct Bytes {
  std::byte* data = nullptr;
  std::uint64_t size = 0;
  std::shared_ptr<void> owner;

  std::string_view text() const { return {reinterpret_cast<const char*>(data), size}; }
  /// Throws an InputError that names `what` if the range does not lie within.
  Bytes part(std::uint64_t offset, std::uint64_t count, std::string_view what) const;
  /// A little-endian unsigned integer of 1, 2, 4 or 8 bytes.
  std::uint64_t number(std::uint64_t offset, Index width, std::string_view what) const;
};

class Descriptor {
 public:
  /// Throws an InputError with errno's text if `number` is negative.
  Descriptor(int number, std::string_view doing);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  operator int() const { return number_; }

 private:
  int number_;
};

/// Throws an InputError: "cannot DOING: " and errno's text.
[[noreturn]] void throw_system_error(std::string_view doing);

/// Writes through the mapping stay private, unless `flags` is MAP_SHARED.
Bytes map_range(int descriptor, std::uint64_t offset, std::uint64_t size, int flags);
Bytes map_whole(int descriptor);
Bytes map_file(const std::filesystem::path& path);

}  // namespace radiance::golden
