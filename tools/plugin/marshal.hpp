#pragma once

#include "radiance/core/kernel.hpp"
#include "radiance/plugin.h"

namespace radiance {

/// Sets the kernel's functions to call those of `declared`, which must outlive it.
void bind_functions(const radiance_kernel& declared, Kernel& kernel);

}  // namespace radiance
