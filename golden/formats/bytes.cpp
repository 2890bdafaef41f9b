#include "bytes.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <system_error>

#include "radiance/core/error.hpp"

namespace radiance::golden {

Bytes Bytes::part(std::uint64_t offset, std::uint64_t count, std::string_view what) const {
  if (offset > size || count > size - offset) {
    throw InputError(fmt::format("it is truncated or damaged: {} needs {} bytes at offset {}, but there are only {}",
                                 what, count, offset, size));
  }
  return {data + offset, count, owner};
}

std::uint64_t Bytes::number(std::uint64_t offset, Index width, std::string_view what) const {
  return load_bits(part(offset, width, what).data, width);
}

Descriptor::Descriptor(int number, std::string_view doing) : number_(number) {
  if (number < 0) throw_system_error(doing);
}

void throw_system_error(std::string_view doing) {
  throw InputError(fmt::format("cannot {}: {}", doing, std::generic_category().message(errno)));
}

Bytes map_range(int descriptor, std::uint64_t offset, std::uint64_t size, int flags) {
  if (size == 0) return {};
  void* const address =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, descriptor, static_cast<off_t>(offset));
  if (address == MAP_FAILED) throw_system_error(fmt::format("map {} bytes into memory", size));
  return {static_cast<std::byte*>(address), size, {address, [size](void* mapped) { munmap(mapped, size); }}};
}

Bytes map_whole(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) throw_system_error("read it");
  if (!S_ISREG(status.st_mode)) throw InputError("it is not a regular file");
  return map_range(descriptor, 0, status.st_size, MAP_PRIVATE);
}

Bytes map_file(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe waits for a writer.
  const int number = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (number < 0 && errno == ENOENT) throw InputError("there is no such file");
  const Bytes file = map_whole(Descriptor(number, "open it"));
  // Unmapping a large file takes a tenth as long as judging it, and munmap uses one core.
  const auto release = [file](void*) {
    constexpr std::uint64_t piece = 8 << 20;
#pragma omp parallel for if (file.size >= 4 * piece)
    for (std::uint64_t first = 0; first < file.size / piece * piece; first += piece)
      madvise(file.data + first, piece, MADV_DONTNEED);
  };
  return {file.data, file.size, {file.data, release}};
}

}  // namespace radiance::golden
