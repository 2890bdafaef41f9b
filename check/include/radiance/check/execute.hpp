#pragma once

#include "radiance/check/judge.hpp"
#include "radiance/core/kernel.hpp"
#include "radiance/fixtures/fixture.hpp"

namespace radiance {

/// What one launch left behind.
struct Execution {
  Call call;                    ///< The fixture's inputs, and the kernel's outputs.
  std::vector<Finding> damage;  ///< To inputs, gaps and guard zones.
};

/// Lets Decline, and whatever else the kernel throws, through.
Execution execute(const Fixture& fixture, const Kernel& kernel, Device& device);

/// Executes and judges. A decline or an exception in the kernel becomes the verdict.
Verdict try_kernel(const Fixture& fixture, const Kernel& kernel, Device& device, JudgeOptions options = {});

}  // namespace radiance
