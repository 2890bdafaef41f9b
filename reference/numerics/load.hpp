#pragma once

#include "dense.hpp"
#include "lanes.hpp"

namespace radiance::numerics {

/// Decodes a bf16 or f16 tile. Further columns of `destination` become zero.
void load_f32(const Tile& tile, const Dense<float>& destination);

}  // namespace radiance::numerics
