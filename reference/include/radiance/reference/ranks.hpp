// Finds a row's largest values by their stored bits. The row is contiguous, and of bf16, f16 or f32.
#pragma once

#include <optional>
#include <span>

#include "radiance/core/region.hpp"

namespace radiance {

/// Whether the choices are distinct places of finite values, and every other value is a number that is no larger.
bool are_largest(const Tile& row, std::span<const double> choices);
/// The first place of the largest value. Nothing if that is not finite, or if there is a NaN.
std::optional<Index> first_largest(const Tile& row);

}  // namespace radiance
