#pragma once

#include <span>

#include "../pages/driver.hpp"
#include "radiance/core/kernel.hpp"

namespace radiance::gpu {

/// One copy.
struct Piece {
  std::byte* destination;
  const std::byte* source;
  Index bytes;
};
inline constexpr std::size_t most_scattered = 128;

/// What libradiance_cuda.so or libradiance_hip.so brings, which is all of this project's device code.
struct Module {
  std::vector<Kernel> kernels;
  driver::Linked runtime;
  /// One launch that copies from pinned memory, whose addresses are those of the destinations modulo 16.
  void (*scatter)(void* stream, std::span<const Piece> pieces) = nullptr;
  std::string targets;  ///< That it was compiled for.
};

}  // namespace radiance::gpu
