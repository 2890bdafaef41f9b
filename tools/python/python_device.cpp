#include "python_device.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "radiance/core/error.hpp"

namespace nb = nanobind;

namespace radiance::python {

void in_python(const std::function<void()>& work) {
  const nb::gil_scoped_acquire gil;
  try {
    work();
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw Interruption{std::make_shared<nb::python_error>(std::move(error))};
    const nb::bytes text(nb::str(error.value()).attr("encode")("utf-8", "backslashreplace"));
    if (error.matches(nb::module_::import_("radiance_oracle._native").attr("Decline"))) throw Decline(text.c_str());
    throw DeviceError(text.c_str());
  }
}

PythonDevice::PythonDevice(nb::object memory)
    : memory_(std::move(memory)),
      description_(nb::cast<std::string>(memory_.attr("description"))),
      profile_(nb::cast<std::string>(memory_.attr("profile"))) {}

std::shared_ptr<std::byte> PythonDevice::allocate(Index bytes) {
  std::byte* address = nullptr;
  in_python([&] {
    const nb::object buffer = memory_.attr("allocate")(bytes);
    address = static_cast<std::byte*>(PyLong_AsVoidPtr(buffer.attr("data_ptr")().ptr()));
    buffers_[address] = buffer;
  });
  return {address, [this](const std::byte* released) {
            const nb::gil_scoped_acquire gil;
            buffers_.erase(released);
          }};
}

nb::tuple PythonDevice::locate(const std::byte* address) const {
  const auto& [start, buffer] = *std::prev(buffers_.upper_bound(address));
  return nb::make_tuple(buffer, address - start);
}

void PythonDevice::copy(const char* direction, const std::byte* device, const std::byte* host, Index bytes) const {
  if (bytes == 0) return;
  in_python([&] {
    // Writable even as a source, because torch has no read-only tensors.
    char* const characters = reinterpret_cast<char*>(const_cast<std::byte*>(host));
    memory_.attr(direction)(*locate(device), nb::steal(PyMemoryView_FromMemory(characters, bytes, PyBUF_WRITE)));
  });
}

void PythonDevice::upload(std::byte* destination, const std::byte* source, Index bytes) {
  copy("upload", destination, source, bytes);
}

void PythonDevice::download(std::byte* destination, const std::byte* source, Index bytes) {
  copy("download", source, destination, bytes);
}

void PythonDevice::synchronize() {
  in_python([&] { memory_.attr("synchronize")(); });
}

std::function<void()> PythonDevice::capture(const std::function<void()>& enqueue) {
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
    in_python([&] {
      const nb::object recorded = memory_.attr("capture")(guarded);
      if (!recorded.is_none()) replay = nb::cast<std::function<void()>>(recorded);
    });
  } catch (const DeviceError&) {
    if (!thrown) throw;
  }
  if (thrown) std::rethrow_exception(thrown);
  if (!replay) return {};
  return [replay] { in_python(replay); };
}

void PythonDevice::launch(nb::handle function, const Launch& launch, const std::string& line) const {
  in_python([&] {
    const nb::dict operands;
    for (const auto& [operand, tensor] : launch.operands) {
      operands[operand.c_str()] =
          memory_.attr("view")(*locate(tensor.data), name(tensor.format), tensor.shape, tensor.strides);
    }
    function(operands, launch.params, line);
  });
}

}  // namespace radiance::python
