// The virtual memory calls of CUDA's driver and of HIP's runtime. From ROCm 6 on they differ only in their prefix.
// gpu/device.cpp checks these declarations against the vendors' headers.
#pragma once

#include <array>

#include "radiance/device/pages.hpp"

namespace radiance::driver {

inline constexpr int pinned = 1;
inline constexpr int on_device = 1;
inline constexpr int read_write = 3;
inline constexpr int least_granularity = 0;

using Handle = std::uint64_t;

struct Location {
  int type = on_device;
  int ordinal = 0;
};

struct Properties {
  int type = pinned;
  int handle_types = 0;
  Location location;
  std::array<std::uint64_t, 2> unused{};
};

struct Access {
  Location location;
  int flags = read_write;
};

}  // namespace radiance::driver
