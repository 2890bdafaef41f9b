#pragma once

#include "device_memory.hpp"
#include "radiance/check/execute.hpp"

namespace radiance {

/// Whether the case asks for guard pages that the device cannot give.
bool lacks_its_fence(const Fixture& fixture, Device& device);

/// A fixture laid out for a device, on the host.
struct LaidOut {
  LaidOut(const Fixture& fixture, Device& device);

  const Fixture& fixture;
  Placement placement;
  std::vector<Buffer> buffers;
};

/// The device memory of one call's operands. Any fixture with the same shapes and layouts can be loaded into it.
class DeviceBuffers {
 public:
  /// Throws Decline if the device has no room.
  DeviceBuffers(const LaidOut& laid_out, Device& device);

  Launch& launch() { return launch_; }
  /// In elements, for the watchdog.
  double work() const { return work_; }

  void load(const LaidOut& laid_out);
  /// Starts the downloads. After the device has synchronised, `result` reads them.
  void fetch();
  Execution result();

 private:
  Device& device_;
  const LaidOut* loaded_;
  Launch launch_;
  double work_ = 0;
  // Each has one entry per buffer.
  std::vector<BufferMemory> memories_;
  std::vector<Tensor> poisons_;  ///< What its decoys were loaded with, one after another.
  std::vector<Tensor> fetched_;
  std::vector<Tensor> fetched_decoys_;
};

/// A kernel's scratch memory, between two guard zones.
class Scratch {
 public:
  Scratch(const Kernel& kernel, const Launch& launch, Device& device);

  std::byte* data() const { return data_; }
  Index bytes() const { return bytes_; }
  /// As the fixture's setting `scratch` says.
  void soil(const Fixture& fixture);
  void fetch();
  std::optional<Finding> damage() const;

 private:
  Device& device_;
  Index bytes_;
  std::shared_ptr<std::byte> memory_;
  std::byte* data_ = nullptr;
  Tensor image_;
  Tensor guards_;  ///< The one before, then the one after.
};

/// Runs `enqueue` on loaded buffers under the watchdog, and returns what each set then holds. If `settles`, the
/// results are fetched only once every stream is idle; if not, they are fetched in stream order.
std::vector<Execution> perform(Device& device, const std::vector<DeviceBuffers*>& buffer_sets, Scratch& scratch,
                               const std::function<void()>& enqueue, bool settles = true);

}  // namespace radiance
