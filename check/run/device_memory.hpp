#pragma once

#include "radiance/core/device.hpp"
#include "radiance/fixtures/fixture.hpp"

namespace radiance {

/// The device's, or 0 if virtual memory is switched off.
Index usable_page_bytes(Device& device);

/// The device memory of one buffer.
struct BufferMemory {
  std::shared_ptr<std::byte> origin;  ///< Where memory offset 0 lies.
  /// Memory outside the extents that is there to be poisoned, where a device that survives faults would have none.
  std::vector<Span> decoys;
};

/// The extents begin at a page, or with Fence::end they end at one. The first of the elements, which are `width` bytes
/// wide, lies at `lead`. Throws Decline if the device has no room.
BufferMemory obtain_memory(Device& device, const std::vector<Extent>& extents, Fence fence, Index width,
                           Index lead = 0);

}  // namespace radiance
