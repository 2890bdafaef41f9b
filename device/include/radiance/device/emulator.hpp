// Runs GPU kernels on the CPU, one fiber per thread. Kernels reach it through portable.hpp.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "radiance/core/device.hpp"

namespace radiance::emulator {

struct Grid {
  int x = 1;
  int y = 1;
  int z = 1;
};

/// Where the running thread is.
struct Place {
  int thread = 0;
  Grid block;
  Grid grid;
  int wave_size = 32;
};
extern thread_local constinit Place place;

/// The most that one lane can pass to `exchange`.
inline constexpr std::size_t exchange_bytes = 64;

/// Runs `body(shared memory)` once per thread. Throws a DeviceError if the launch is invalid or a barrier deadlocks.
void launch(void* stream, Grid grid, int threads, std::size_t shared_bytes, const std::function<void(void*)>& body);

void sync_block();
/// Waits for the aligned group of `width` lanes, 32 or 64, that holds this thread.
void sync_lanes(int width);
/// Publishes bytes to the same group. Returns every lane's, `exchange_bytes` apart, valid until the next exchange.
const std::byte* exchange(const void* mine, std::size_t bytes, int width);

std::shared_ptr<Device> open_device();

}  // namespace radiance::emulator
