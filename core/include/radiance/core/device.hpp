#pragma once

#include <functional>
#include <memory>
#include <string>

#include "radiance/core/settings.hpp"

namespace radiance {

/// Where kernels run. Copies and launches are ordered on the device's one stream.
class Device {
 public:
  virtual ~Device() = default;

  /// "emulator", "cuda", "hip", or a binding's own.
  virtual std::string backend() const = 0;
  /// For reports: "NVIDIA H100 80GB HBM3".
  virtual std::string description() const = 0;
  /// A recipe step that this hardware imposes on every kernel, or nothing.
  virtual std::string profile() const { return {}; }

  /// Takes what applies to it from a case's settings, such as the emulator's wave size.
  virtual void configure(const Settings& /*settings*/) {}

  /// Uninitialised and aligned to 256 bytes.
  virtual std::shared_ptr<std::byte> allocate(Index bytes) = 0;
  virtual void upload(std::byte* destination, const std::byte* source, Index bytes) = 0;
  /// The bytes are there after the next synchronize().
  virtual void download(std::byte* destination, const std::byte* source, Index bytes) = 0;
  /// Throws a DeviceError if a kernel faulted.
  virtual void synchronize() = 0;
  /// The back end's own handle: a cudaStream_t, a hipStream_t, or the emulator's stream.
  virtual void* stream() = 0;

  /// Records what `enqueue` puts on the stream, without running it. Calling the result replays it on the stream.
  /// Empty if the device has no graphs.
  virtual std::function<void()> capture(const std::function<void()>& /*enqueue*/) { return {}; }
};

}  // namespace radiance
