#pragma once

namespace radiance::emulator {

/// What a launch's stream handle points to.
struct Stream {
  int wave_size = 32;
};

}  // namespace radiance::emulator
