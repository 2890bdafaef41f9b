#pragma once

#include "radiance/core/call.hpp"

namespace radiance {

/// Why a kernel that serves only `serves` must not be given this call, or nothing. Generated cases keep to what a
/// kernel serves, but a case line or a recorded call may not.
std::optional<std::string> reason_unserved(const Call& call, const Narrowing& serves);

}  // namespace radiance
