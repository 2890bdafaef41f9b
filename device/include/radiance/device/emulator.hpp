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

/// Runs `body(shared memory)` once per thread: now, or on each replay if the stream is being captured. Throws a
/// DeviceError if the launch is invalid, if it is on the default stream, or if a barrier deadlocks or diverges.
void launch(void* stream, Grid grid, int threads, std::size_t shared_bytes, const std::function<void(void*)>& body);
/// Puts host work on the stream, as an asynchronous memset or copy does.
void enqueue(void* stream, std::function<void()> work);
/// Call it before the host reads device memory. Like its GPU counterparts, it makes a capture fail.
void synchronize(void* stream);

/// All threads that have not returned must come from the same line of source.
void sync_block(const char* file = __builtin_FILE(), int line = __builtin_LINE());
/// Lets other threads and blocks run. A loop that waits for one of them must call it.
void yield();
/// Waits for the aligned group of `width` lanes, 32 or 64, that holds this thread.
void sync_lanes(int width);
/// Publishes bytes to the same group. Returns every lane's, `exchange_bytes` apart, valid until the next exchange.
const std::byte* exchange(const void* mine, std::size_t bytes, int width);

std::shared_ptr<Device> open_device();

}  // namespace radiance::emulator
