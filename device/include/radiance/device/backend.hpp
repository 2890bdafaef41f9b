#pragma once

#include "radiance/core/kernel.hpp"

namespace radiance {

/// A device, and the built-in kernels as compiled for it.
struct Backend {
  std::shared_ptr<Device> device;
  std::vector<Kernel> kernels;
};

/// "emulator", "cuda" or "hip". With no name: a GPU if there is one, else the emulator. Throws NoDevice.
Backend open_backend(std::string_view name = {});

}  // namespace radiance
