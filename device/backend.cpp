#include "radiance/device/backend.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include "gpu/device.hpp"
#include "kernels/kernels.hpp"
#include "radiance/core/error.hpp"
#include "radiance/device/emulator.hpp"

namespace radiance {
namespace {

// The module lies beside the project's other libraries, on the program's run path. It is never unloaded.
gpu::Module load_module(std::string_view name) {
  void* const library = dlopen(fmt::format("libradiance_{}.so", name).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = library != nullptr ? dlsym(library, "radiance_open_module") : nullptr;
  if (entry == nullptr)
    throw NoDevice(fmt::format("the built-in {} kernels were not built, or cannot be loaded: {}", name, dlerror()));
  gpu::Module module;
  reinterpret_cast<void (*)(gpu::Module*)>(entry)(&module);
  return module;
}

Backend open_gpu(std::string_view name, gpu::Module module) {
  const Vendor vendor = name == "hip" ? Vendor::amd : Vendor::nvidia;
  try {
    const gpu::Card card = gpu::find_card(vendor, module.runtime);
    if (module.runtime.empty()) driver::Driver::load(vendor);
    return {gpu::make_device(driver::Driver(vendor, std::move(module.runtime)), card, module.scatter),
            std::move(module.kernels), fmt::format("{}, {} GiB; {}", card.target, card.bytes >> 30, card.runtime)};
  } catch (const DeviceError& error) {
    throw NoDevice(fmt::format("there is no {} device: {}", name, error.what()));
  }
}

}  // namespace

Backend open_backend(std::string_view name) {
  if (name == "cuda" || name == "hip") return open_gpu(name, load_module(name));
  if (!name.empty() && name != "emulator")
    throw InputError(fmt::format("the back ends are emulator, cuda and hip, not '{}'", name));
  for (const std::string_view gpu : {"cuda", "hip"}) {
    try {
      if (name.empty()) return open_backend(gpu);
    } catch (const NoDevice&) {
      continue;
    }
  }
  return {emulator::open_device(), kernels::built_in()};
}

Backend open_for_plugins(std::string_view name) {
  try {
    return open_backend(name);
  } catch (const NoDevice&) {
    // The module may be missing, or have a runtime that is too new for the driver.
    return open_gpu(name, {});
  }
}

std::string built_in_targets(std::string_view name) { return load_module(name).targets; }

}  // namespace radiance
