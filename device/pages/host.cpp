#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "radiance/core/error.hpp"
#include "radiance/device/pages.hpp"

namespace radiance {
namespace {

class HostPages final : public Pages {
  Index page_bytes() const override { return getpagesize(); }

  std::shared_ptr<std::byte> map_anew(Index bytes, const std::vector<Span>& backed) override {
    void* const start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw DeviceError(std::strerror(errno));
    std::shared_ptr<std::byte> memory(static_cast<std::byte*>(start),
                                      [bytes](std::byte* used) { munmap(used, bytes); });
    for (const Span range : backed) {
      if (mprotect(memory.get() + range.begin, range.count, PROT_READ | PROT_WRITE) != 0)
        throw DeviceError(std::strerror(errno));
    }
    return memory;
  }
};

}  // namespace

std::unique_ptr<Pages> host_pages() { return std::make_unique<HostPages>(); }

}  // namespace radiance
