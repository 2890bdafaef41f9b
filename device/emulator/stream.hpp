#pragma once

#include <functional>
#include <vector>

#include "radiance/core/random.hpp"

namespace radiance::emulator {

enum class Order : std::uint8_t { forward, reverse, shuffled };
using Graph = std::vector<std::function<void()>>;

/// What a launch's stream handle points to.
struct Stream {
  int wave_size = 32;
  Order order = Order::forward;
  Random random{0};
  std::byte poison{0xFF};  ///< What shared memory starts as. 0xFF is NaN in every float format.
  Graph* graph = nullptr;  ///< Set during a capture.
};

/// Throws a DeviceError for the default stream.
Stream& stream_of(void* handle);

}  // namespace radiance::emulator
