// Where buffers lie on a device: between unmapped pages or, where a fault is unsafe, between decoys.
#include "device_memory.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "radiance/check/execute.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/plan.hpp"

namespace radiance {
namespace {

constexpr Index unmapped_margin = Index{16} << 20;
constexpr Index decoy_margin = Index{256} << 10;

// In order, with those that touch joined.
std::vector<Span> joined(std::vector<Span> spans) {
  std::ranges::sort(spans, {}, &Span::begin);
  std::vector<Span> result;
  for (const Span span : spans) {
    if (result.empty() || span.begin > result.back().end()) result.push_back(span);
    result.back().count = std::max(result.back().end(), span.end()) - result.back().begin;
  }
  return result;
}

std::vector<Span> without(const std::vector<Span>& spans, const std::vector<Span>& holes) {
  std::vector<Span> result;
  for (const Span span : joined(spans)) {
    Index begin = span.begin;
    for (const Span hole : holes) {
      if (hole.end() <= begin || hole.begin >= span.end()) continue;
      if (hole.begin > begin) result.push_back({begin, hole.begin - begin});
      begin = hole.end();
    }
    if (begin < span.end()) result.push_back({begin, span.end() - begin});
  }
  return result;
}

// A margin at each end, and each place where an extent appears to a kernel that keeps its offset in 32 bits: of bytes
// or of elements, signed or not.
std::vector<Span> decoys_for(const std::vector<Span>& used, Index width, Index lead) {
  std::vector<Span> decoys{{-decoy_margin, decoy_margin}, {used.back().end(), decoy_margin}};
  for (const Span span : used) {
    for (const Index period : {Index{1} << 32, width << 32}) {
      for (const Index lowest : {Index{0}, -period / 2}) {
        for (const Index edge : {span.begin, span.end()}) {
          const Index wraps = (std::max<Index>(edge - lead, 0) - lowest) / period;
          if (wraps > 0) decoys.push_back({span.begin - wraps * period, span.count});
        }
      }
    }
  }
  return without(decoys, used);
}

BufferMemory allocate_whole(Device& device, Index bytes) {
  if (bytes > largest_case_bytes) throw DeviceError("it has no sparse memory");
  const std::shared_ptr<std::byte> memory = device.allocate(decoy_margin + bytes + decoy_margin);
  return {{memory, memory.get() + decoy_margin}, {{-decoy_margin, decoy_margin}, {bytes, decoy_margin}}};
}

BufferMemory lay_out(Device& device, const std::vector<Extent>& extents, Fence fence, Index width, Index lead) {
  std::vector<Span> used;
  for (const Extent& extent : extents) used.push_back({extent.memory_offset, extent.bytes});
  const Index bytes = used.back().end();
  const bool is_sparse = used.size() > 1;
  const bool may_fault = device.survives_faults() || fence != Fence::none;
  const Index page = may_fault || is_sparse ? usable_page_bytes(device) : 0;
  if (page == 0) return allocate_whole(device, bytes);

  const std::vector<Span> decoys = may_fault ? std::vector<Span>() : decoys_for(used, width, lead);
  used.insert(used.end(), decoys.begin(), decoys.end());
  Index size = round_up(std::max<Index>(bytes, 1), page);
  // Few distinct sizes let the device reuse its mappings.
  if (!is_sparse && size < Index{64} << 20) size = static_cast<Index>(std::bit_ceil<std::uint64_t>(size));
  // An offset that wraps to a negative 32-bit number must find nothing of another buffer either.
  const Index reach = std::max(is_sparse ? width << 31 : 0, decoys.empty() ? 0 : -decoys.front().begin);
  const Index margin = round_up(unmapped_margin + reach, page);
  const Index origin = margin + (fence == Fence::end ? size - bytes : 0);
  std::vector<Span> backed;
  for (const Span span : used) {
    const Index begin = (origin + span.begin) / page * page;
    backed.push_back({begin, round_up(origin + span.end(), page) - begin});
  }
  if (!is_sparse) backed = {{margin, size}};
  const std::shared_ptr<std::byte> memory = device.map(margin + size + round_up(unmapped_margin, page), joined(backed));
  return {{memory, memory.get() + origin}, decoys};
}

}  // namespace

bool is_virtual_memory_off() {
  const char* const value = std::getenv("RADIANCE_NO_VIRTUAL_MEMORY");
  return value != nullptr && !std::string_view(value).empty() && std::string_view(value) != "0";
}

Index usable_page_bytes(Device& device) { return is_virtual_memory_off() ? 0 : device.page_bytes(); }

BufferMemory obtain_memory(Device& device, const std::vector<Extent>& extents, Fence fence, Index width, Index lead) {
  try {
    return lay_out(device, extents, fence, width, lead);
  } catch (const DeviceError& error) {
    throw Decline(fmt::format("the device cannot hold the case: {}", error.what()));
  }
}

}  // namespace radiance
