#pragma once

#include "radiance/device/driver.hpp"

namespace radiance::gpu {

struct Card {
  std::string name;
  std::string target;  ///< "sm_90" or "gfx1201"
  Index bytes = 0;
  std::string runtime;  ///< The version and the path of CUDA's driver or HIP's runtime.
};

/// The first visible one. It leaves the runtime of this process unstarted. Throws a DeviceError if there is none.
Card find_card(Vendor vendor, const driver::Linked& linked);

}  // namespace radiance::gpu
