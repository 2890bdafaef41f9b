#pragma once

#include <nanobind/nanobind.h>

#include <map>

#include "radiance/core/kernel.hpp"

namespace radiance::python {

/// Carries Ctrl-C, or anything else that is no `Exception`, past the handlers that would blame it on the kernel.
struct Interruption {
  std::shared_ptr<nanobind::python_error> cause;

  void restore() const { cause->restore(); }
};

/// Runs Python code from a thread that does not hold the GIL. Throws Decline for a `Decline`, DeviceError for any other
/// `Exception`, and otherwise Interruption.
void in_python(const std::function<void()>& work);

/// A device whose memory and stream belong to a Python object: memory.TorchMemory.
class PythonDevice : public Device {
 public:
  explicit PythonDevice(nanobind::object memory);

  std::string backend() const override { return "torch"; }
  std::string description() const override { return description_; }
  std::string profile() const override { return profile_; }

  void configure(const Settings& settings) override { settings_ = settings; }
  /// Of the case that is being run. Empty for a recorded call.
  const Settings& settings() const { return settings_; }

  std::shared_ptr<std::byte> allocate(Index bytes) override;
  void upload(std::byte* destination, const std::byte* source, Index bytes) override;
  void download(std::byte* destination, const std::byte* source, Index bytes) override;
  void synchronize() override;
  void* stream() override { return nullptr; }
  std::function<void()> capture(const std::function<void()>& enqueue) override;

  /// Calls `function(operands, params, line)`, with each operand as a torch view.
  void launch(nanobind::handle function, const Launch& launch, const std::string& line) const;

 private:
  /// The buffer that holds an address, and the address's offset in it.
  nanobind::tuple locate(const std::byte* address) const;
  void copy(const char* direction, const std::byte* device, const std::byte* host, Index bytes) const;

  nanobind::object memory_;
  std::string description_;
  std::string profile_;
  Settings settings_;
  std::map<const std::byte*, nanobind::object> buffers_;
};

}  // namespace radiance::python
