// The usual test, for comparison: dense normal inputs, and rtol = atol = 1e-2 against the reference.
#pragma once

#include "radiance/core/kernel.hpp"

namespace radiance::selftest {

/// For emulator kernels. It keeps the generator's sizes, formats and options, which few hand-written tests match.
/// A crash or a hang fails it too.
bool fails_fixed_tolerance(const Kernel& kernel, Device& device, std::uint64_t seed, Index cases);

}  // namespace radiance::selftest
