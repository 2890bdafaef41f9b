#pragma once

#include <list>
#include <memory>
#include <vector>

#include "radiance/core/region.hpp"

namespace radiance {

/// Address ranges with memory behind some of their pages. Guard pages and offsets past 2^31 are made of these.
class Pages {
 public:
  virtual ~Pages() = default;

  /// 0 if there is no virtual memory.
  virtual Index page_bytes() const = 0;
  /// As Device::map. Mapping costs more than a small case does, so ranges are kept and handed out again.
  std::shared_ptr<std::byte> map(Index bytes, const std::vector<Span>& backed);

 private:
  struct Kept {
    Index bytes;
    std::vector<Span> backed;
    std::shared_ptr<std::byte> memory;
  };

  virtual std::shared_ptr<std::byte> map_anew(Index bytes, const std::vector<Span>& backed) = 0;

  std::list<Kept> kept_;  ///< The most recently used first.
};

std::unique_ptr<Pages> host_pages();

enum class Vendor : std::uint8_t { nvidia, amd };

/// Uses the driver that the process has loaded, and so links to none. That GPU's context must be current.
std::unique_ptr<Pages> gpu_pages(Vendor vendor, int ordinal);

/// Whether anything in this process has started the runtime, after which a forked child cannot.
bool runtime_has_started(Vendor vendor);

}  // namespace radiance
