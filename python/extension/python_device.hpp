#pragma once

#include <nanobind/nanobind.h>

#include <map>

#include "radiance/check/workers.hpp"
#include "radiance/core/kernel.hpp"
#include "radiance/device/copies.hpp"

namespace radiance::python {

/// Carries Ctrl-C, or anything else that is no `Exception`, past the handlers that would blame it on the kernel.
/// Only its `cause` leaves a worker: the exception's module, class and message, one to a line.
struct Interruption : Escape {
  std::shared_ptr<nanobind::python_error> error;
};

/// Runs Python code from a thread that does not hold the GIL. Throws Decline for a `Decline`, DeviceError for any other
/// `Exception`, and otherwise Interruption.
void in_python(const std::function<void()>& work);

/// A kernel whose launch is a Python function of (operands, params, case line). It gives Device::returned_formats.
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
  /// Each worker calls `prepare` before anything else.
  PythonDevice(nanobind::object memory, nanobind::object prepare);

  std::string backend() const override { return "torch"; }
  std::string description() const override;
  std::string profile() const override;
  bool survives_faults() const override { return vendor_ != Vendor::amd; }
  Index most_workers() const override;
  pid_t fork_worker() override;
  /// A plain Python loop over the elements is a right kernel too.
  TimeLimit time_limit() const override { return {20, vendor_ ? 1e-6 : 3e-5}; }

  void configure(const Settings& settings) override {
    settings_ = settings;
    line_.clear();
    returned_formats_.clear();
  }

  std::shared_ptr<std::byte> allocate(Index bytes) override;
  Index page_bytes() override { return pages().page_bytes(); }
  std::shared_ptr<std::byte> map(Index bytes, const std::vector<Span>& backed) override;
  void upload(std::byte* destination, const std::byte* source, Index bytes) override;
  void download(std::byte* destination, const std::byte* source, Index bytes) override;
  void synchronize() override;
  /// A worker's first call of the device.
  void* stream() override;
  std::map<std::string, Format> returned_formats() const override { return returned_formats_; }
  std::function<void()> capture(const std::function<void()>& enqueue) override;

  /// The kernel must outlive the result.
  Kernel bind(const PythonKernel& kernel);

 private:
  template <class T>
  T ask(const char* attribute) const;
  Pages& pages();
  /// Keeps a torch tensor of bytes for as long as the result lives, which points to its start.
  std::shared_ptr<std::byte> keep(const nanobind::object& buffer);
  /// The buffer that holds an address, and the address's offset in it.
  nanobind::tuple locate(const std::byte* address) const;
  template <class Work>
  void with_copies(const Work& work);

  nanobind::object memory_;
  nanobind::object prepare_;
  bool is_new_worker_ = false;
  std::optional<Vendor> vendor_;  ///< None for the CPU.
  int ordinal_;
  std::unique_ptr<Pages> pages_;
  std::optional<driver::Driver> driver_;
  std::optional<gpu::Copies> copies_;
  Settings settings_;  ///< Of the case that is being run. Empty for a recorded call.
  std::string line_;   ///< The same as text, once a launch has needed it.
  std::map<std::string, Format> returned_formats_;
  std::map<const std::byte*, nanobind::object> buffers_;
};

}  // namespace radiance::python
