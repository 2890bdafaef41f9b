#pragma once

#include "radiance/core/kernel.hpp"
#include "radiance/device/copies.hpp"

namespace radiance::gpu {

/// What libradiance_cuda.so or libradiance_hip.so brings, which is all of this project's device code.
struct Module {
  std::vector<Kernel> kernels;
  driver::Linked runtime;
  Scatter scatter = nullptr;
  std::string targets;  ///< That it was compiled for.
};

}  // namespace radiance::gpu
