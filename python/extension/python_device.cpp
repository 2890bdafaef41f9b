#include "python_device.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <csignal>
#include <utility>

#include "radiance/core/error.hpp"
#include "radiance/fixtures/case.hpp"
#include "radiance/reference/catalog.hpp"

namespace nb = nanobind;

namespace radiance::python {

void in_python(const std::function<void()>& work) {
  const nb::gil_scoped_acquire gil;
  try {
    work();
  } catch (nb::python_error& error) {
    const nb::bytes text(nb::str(error.value()).attr("encode")("utf-8", "backslashreplace"));
    if (!error.matches(PyExc_Exception)) {
      const auto part = [&](const char* name) { return nb::cast<std::string>(error.type().attr(name)) + "\n"; };
      const Escape escape{part("__module__") + part("__qualname__") + text.c_str()};
      throw Interruption{escape, std::make_shared<nb::python_error>(std::move(error))};
    }
    if (error.matches(nb::module_::import_("radiance_oracle._native").attr("Decline"))) throw Decline(text.c_str());
    throw DeviceError(text.c_str());
  }
}

PythonDevice::PythonDevice(nb::object memory, nb::object prepare)
    : memory_(std::move(memory)), prepare_(std::move(prepare)), ordinal_(nb::cast<int>(memory_.attr("ordinal"))) {
  const auto vendor = nb::cast<std::string>(memory_.attr("vendor"));
  if (!vendor.empty()) vendor_ = vendor == "amd" ? Vendor::amd : Vendor::nvidia;
}

template <class T>
T PythonDevice::ask(const char* attribute) const {
  T value{};
  in_python([&] { value = nb::cast<T>(memory_.attr(attribute)); });
  return value;
}

std::string PythonDevice::description() const { return ask<std::string>("description"); }
std::string PythonDevice::profile() const { return ask<std::string>("profile"); }
Index PythonDevice::most_workers() const { return ask<Index>("most_workers"); }

pid_t PythonDevice::fork_worker() {
  const nb::gil_scoped_acquire gil;
  PyOS_BeforeFork();
  const pid_t process = fork();
  is_new_worker_ = process == 0;
  is_new_worker_ ? PyOS_AfterFork_Child() : PyOS_AfterFork_Parent();
  // The worker's kernel thread is not the one in which Python handles signals.
  if (is_new_worker_) std::signal(SIGINT, [](int) { kill(getppid(), SIGINT); });
  return process;
}

void* PythonDevice::stream() {
  if (!std::exchange(is_new_worker_, false)) return nullptr;
  // Never released, so that the worker is one Python thread throughout.
  PyGILState_Ensure();
  PyEval_SaveThread();
  in_python([&] { prepare_(); });
  return nullptr;
}

Pages& PythonDevice::pages() {
  if (!pages_) pages_ = vendor_ ? gpu_pages(*vendor_, ordinal_) : host_pages();
  return *pages_;
}

std::shared_ptr<std::byte> PythonDevice::keep(const nb::object& buffer) {
  auto* const start = static_cast<std::byte*>(PyLong_AsVoidPtr(buffer.attr("data_ptr")().ptr()));
  buffers_[start] = buffer;
  return {start, [this](const std::byte* released) {
            const nb::gil_scoped_acquire gil;
            buffers_.erase(released);
          }};
}

std::shared_ptr<std::byte> PythonDevice::allocate(Index bytes) {
  std::shared_ptr<std::byte> memory;
  in_python([&] { memory = keep(memory_.attr("allocate")(bytes)); });
  return memory;
}

std::shared_ptr<std::byte> PythonDevice::map(Index bytes, const std::vector<Span>& backed) {
  using Owner = std::shared_ptr<std::byte>;
  const Owner range = pages().map(bytes, backed);
  Owner kept;
  in_python([&] {
    // The tensor owns the range, since a kernel may hold on to its operands.
    const nb::capsule owner(new Owner(range), [](void* held) noexcept { delete static_cast<Owner*>(held); });
    const int kind = !vendor_                  ? nb::device::cpu::value
                     : *vendor_ == Vendor::amd ? nb::device::rocm::value
                                               : nb::device::cuda::value;
    const auto size = static_cast<std::size_t>(backed.back().end() - backed.front().begin);
    kept = keep(nb::cast(nb::ndarray<nb::pytorch, std::uint8_t>(range.get() + backed.front().begin, {size}, owner, {},
                                                                nb::dtype<std::uint8_t>(), kind, ordinal_)));
  });
  return {kept, range.get()};
}

nb::tuple PythonDevice::locate(const std::byte* address) const {
  const auto& [start, buffer] = *std::prev(buffers_.upper_bound(address));
  return nb::make_tuple(buffer, address - start);
}

template <class Work>
void PythonDevice::with_copies(const Work& work) {
  try {
    if (!copies_) {
      void* stream = nullptr;
      in_python([&] { stream = PyLong_AsVoidPtr(memory_.attr("stream")().ptr()); });
      copies_.emplace(driver_.emplace(vendor_.value()), stream, nullptr);
    }
    work(*copies_);
  } catch (const DeviceError& error) {
    throw DeviceError(std::string("the GPU faulted: ") + error.what());
  }
}

void PythonDevice::upload(std::byte* destination, const std::byte* source, Index bytes) {
  if (!vendor_) return copy_bytes(destination, source, bytes);
  with_copies([&](gpu::Copies& copies) { copies.upload(destination, source, bytes); });
}

void PythonDevice::download(std::byte* destination, const std::byte* source, Index bytes) {
  if (!vendor_) return copy_bytes(destination, source, bytes);
  with_copies([&](gpu::Copies& copies) { copies.download(destination, source, bytes); });
}

void PythonDevice::synchronize() {
  if (vendor_) with_copies([](gpu::Copies& copies) { copies.finish(); });
}

std::function<void()> PythonDevice::capture(const std::function<void()>& enqueue) {
  if (!vendor_) return {};
  // What `enqueue` throws keeps its C++ type by not passing through Python.
  std::exception_ptr thrown;
  const std::function<void()> guarded = [&] {
    try {
      enqueue();
    } catch (...) {
      thrown = std::current_exception();
    }
  };
  std::function<void()> replay;
  try {
    in_python([&] { replay = nb::cast<std::function<void()>>(memory_.attr("capture")(guarded)); });
  } catch (const DeviceError&) {
    if (!thrown) throw;
  }
  if (thrown) std::rethrow_exception(thrown);
  return [replay] { in_python(replay); };
}

Kernel PythonDevice::bind(const PythonKernel& kernel) {
  const auto launch = [this, &kernel](const Launch& arguments) {
    if (line_.empty() && !settings_.empty()) line_ = Case{&find_op(kernel.op), settings_}.text();
    in_python([&] {
      const nb::dict operands;
      for (const auto& [operand, tensor] : arguments.operands) {
        operands[operand.c_str()] =
            memory_.attr("view")(*locate(tensor.data), name(tensor.format), tensor.shape, tensor.strides);
      }
      returned_formats_.clear();
      for (const auto& [output, format] : nb::cast<Settings>(kernel.launch(operands, arguments.params, line_)))
        returned_formats_[output] = parse_format(format).value();
    });
  };
  return {.name = kernel.name,
          .op = kernel.op,
          .launch = launch,
          .recipe = kernel.recipe,
          .serves = kernel.serves,
          .laws = kernel.laws};
}

}  // namespace radiance::python
