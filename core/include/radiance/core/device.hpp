#pragma once

#include <unistd.h>

#include <functional>
#include <memory>
#include <string>

#include "radiance/core/region.hpp"
#include "radiance/core/settings.hpp"

namespace radiance {

/// How long a launch may take before it counts as hung.
struct TimeLimit {
  double seconds;
  double seconds_per_element;
};

/// Where kernels run. It has one stream.
class Device {
 public:
  virtual ~Device() = default;

  /// "emulator", "cuda", "hip", or a binding's own.
  virtual std::string backend() const = 0;
  /// For reports: "NVIDIA H100 80GB HBM3".
  virtual std::string description() const = 0;
  /// A recipe step that this hardware imposes on every kernel, or nothing.
  virtual std::string profile() const { return {}; }
  /// Whether a fault costs no more than its process. One on an AMD card may reset the card, so none is provoked
  /// unless it is asked for, and none is repeated.
  virtual bool survives_faults() const { return true; }

  /// How many forked processes may use the device at once. With 0, kernels run in the caller's process.
  virtual Index most_workers() const { return 0; }
  /// Starts one of them. A binding's interpreter has to be told.
  virtual pid_t fork_worker() { return fork(); }
  virtual TimeLimit time_limit() const { return {20, 1e-7}; }

  /// Takes what applies to it from a case's settings, such as the emulator's wave size.
  virtual void configure(const Settings& /*settings*/) {}

  /// Uninitialised and aligned to 256 bytes.
  virtual std::shared_ptr<std::byte> allocate(Index bytes) = 0;
  /// The unit of `map`. With 0, generated cases have neither guard pages nor offsets past 2^31.
  virtual Index page_bytes() { return 0; }
  /// Address space of which only the `backed` ranges, in whole pages, need be memory. Touching the rest should fault.
  virtual std::shared_ptr<std::byte> map(Index bytes, const std::vector<Span>& /*backed*/) { return allocate(bytes); }
  /// It may be held back until the next deliver_uploads(), download() or synchronize().
  virtual void upload(std::byte* destination, const std::byte* source, Index bytes) = 0;
  /// Makes the uploads so far come before whatever is enqueued next, on the device's stream or on the default one.
  virtual void deliver_uploads() { synchronize(); }
  /// The bytes are there after the next synchronize().
  virtual void download(std::byte* destination, const std::byte* source, Index bytes) = 0;
  /// Waits for every stream. Throws a DeviceError if a kernel faulted, and goes on throwing if the device is lost.
  virtual void synchronize() = 0;
  /// The back end's own handle: a cudaStream_t, a hipStream_t, or the emulator's stream.
  virtual void* stream() = 0;

  /// The outputs that a binding's kernel has returned, since `configure`, in another format than their buffers'. The
  /// buffers hold them converted.
  virtual std::map<std::string, Format> returned_formats() const { return {}; }

  /// Records what `enqueue` puts on the stream, without running it. Calling the result replays it on the stream.
  /// Empty if the device has no graphs. Throws if the work cannot be recorded, as when it waits for the host.
  virtual std::function<void()> capture(const std::function<void()>& /*enqueue*/) { return {}; }
};

}  // namespace radiance
