#pragma once

#include "radiance/core/kernel.hpp"

namespace radiance {

/// A device, and the built-in kernels as compiled for it.
struct Backend {
  std::shared_ptr<Device> device;
  std::vector<Kernel> kernels;
  std::string details;  ///< A GPU's target, memory and runtime.
};

/// "emulator", "cuda" or "hip". With no name: a GPU if there is one, else the emulator. Throws NoDevice.
Backend open_backend(std::string_view name = {});
/// The same, but a GPU for which the built-in kernels were not built comes without any.
Backend open_for_plugins(std::string_view name);

/// What the built-in kernels of "cuda" or "hip" were compiled for. Throws NoDevice if they were not.
std::string built_in_targets(std::string_view name);

}  // namespace radiance
