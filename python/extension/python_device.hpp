#pragma once

#include <nanobind/nanobind.h>

#include <map>

#include "radiance/core/kernel.hpp"
#include "radiance/device/pages.hpp"

namespace radiance::python {

/// Carries Ctrl-C, or anything else that is no `Exception`, past the handlers that would blame it on the kernel.
struct Interruption {
  std::shared_ptr<nanobind::python_error> cause;

  void restore() const { cause->restore(); }
};

/// Runs Python code from a thread that does not hold the GIL. Throws Decline for a `Decline`, DeviceError for any other
/// `Exception`, and otherwise Interruption.
void in_python(const std::function<void()>& work);

/// A kernel whose launch is a Python function of (operands, params, case line).
struct PythonKernel {
  std::string name;
  std::string op;
  nanobind::object launch;
  std::string recipe;
  Narrowing serves;
  std::vector<std::string> laws;
};

/// A device whose stream and tensors belong to a Python object: memory.TorchMemory.
class PythonDevice : public Device {
 public:
  /// Without `has_pages` a stray read cannot fault.
  PythonDevice(nanobind::object memory, bool has_pages);

  std::string backend() const override { return "torch"; }
  std::string description() const override { return description_; }
  std::string profile() const override { return profile_; }
  /// A plain Python loop over the elements is a right kernel too.
  TimeLimit time_limit() const override { return {20, vendor_ ? 1e-6 : 3e-5}; }

  void configure(const Settings& settings) override { settings_ = settings; }

  std::shared_ptr<std::byte> allocate(Index bytes) override;
  Index page_bytes() override { return has_pages_ ? pages().page_bytes() : 0; }
  std::shared_ptr<std::byte> map(Index bytes, const std::vector<Span>& backed) override;
  void upload(std::byte* destination, const std::byte* source, Index bytes) override;
  void download(std::byte* destination, const std::byte* source, Index bytes) override;
  void synchronize() override;
  void* stream() override { return nullptr; }
  std::function<void()> capture(const std::function<void()>& enqueue) override;

  /// The kernel must outlive the result.
  Kernel bind(const PythonKernel& kernel) const;

 private:
  Pages& pages();
  /// Keeps a torch tensor of bytes for as long as the result lives, which points to its start.
  std::shared_ptr<std::byte> keep(const nanobind::object& buffer);
  /// The buffer that holds an address, and the address's offset in it.
  nanobind::tuple locate(const std::byte* address) const;
  void copy(const char* direction, const std::byte* device, const std::byte* host, Index bytes) const;

  nanobind::object memory_;
  std::string description_;
  std::string profile_;
  std::optional<Vendor> vendor_;  ///< None for the CPU.
  int ordinal_;
  bool has_pages_;
  std::unique_ptr<Pages> pages_;
  Settings settings_;  ///< Of the case that is being run. Empty for a recorded call.
  std::map<const std::byte*, nanobind::object> buffers_;
};

}  // namespace radiance::python
