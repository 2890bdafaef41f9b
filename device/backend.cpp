#include "radiance/device/backend.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include "kernels/kernels.hpp"
#include "radiance/core/error.hpp"
#include "radiance/device/emulator.hpp"

namespace radiance {
namespace {

// The module lies beside the project's other libraries, on the program's run path. It is never unloaded.
Backend open_module(std::string_view name) {
  void* const module = dlopen(fmt::format("libradiance_{}.so", name).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = module != nullptr ? dlsym(module, "radiance_open_backend") : nullptr;
  if (entry == nullptr)
    throw NoDevice(fmt::format("the {} back end was not built, or cannot be loaded: {}", name, dlerror()));
  Backend backend;
  reinterpret_cast<void (*)(Backend*)>(entry)(&backend);
  return backend;
}

}  // namespace

Backend open_backend(std::string_view name) {
  if (name == "cuda" || name == "hip") return open_module(name);
  if (!name.empty() && name != "emulator")
    throw InputError(fmt::format("the back ends are emulator, cuda and hip, not '{}'", name));
  for (const std::string_view gpu : {"cuda", "hip"}) {
    try {
      if (name.empty()) return open_module(gpu);
    } catch (const NoDevice&) {
      continue;
    }
  }
  return {emulator::open_device(), kernels::built_in()};
}

}  // namespace radiance
