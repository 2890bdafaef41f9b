#pragma once

#include <memory>
#include <vector>

#include "radiance/core/region.hpp"

namespace radiance::gpu {

/// Address ranges with pages mapped into parts of them. It needs an open context.
class VirtualMemory : public std::enable_shared_from_this<VirtualMemory> {
 public:
  VirtualMemory();
  VirtualMemory(const VirtualMemory&) = delete;
  VirtualMemory& operator=(const VirtualMemory&) = delete;
  ~VirtualMemory();

  /// 0 if the driver has no virtual memory.
  Index page_bytes() const { return page_bytes_; }
  std::shared_ptr<std::byte> map(Index bytes, const std::vector<Span>& backed);

 private:
  struct Range;
  struct SparePages;

  Index page_bytes_ = 0;
  std::unique_ptr<SparePages> spare_;
};

/// Whether anything in this process has started the runtime, after which a forked child cannot.
bool runtime_has_started();

}  // namespace radiance::gpu
