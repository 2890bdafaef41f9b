#pragma once

#include <stdexcept>

namespace radiance {

/// Bad usage or unreadable input. The message names the cause.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Thrown by a kernel that does not serve a call. Neither a pass nor a failure.
struct Decline : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The requested back end was not built, or has no device.
struct NoDevice : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A launch was refused, or a kernel faulted.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace radiance
