#pragma once

#include "dense.hpp"
#include "lanes.hpp"

namespace radiance::numerics {

inline bool is_16_bit(Format format) { return format == Format::bf16 || format == Format::f16; }

/// Decodes a bf16 or f16 tile. Further columns of `destination` become zero.
void load_f32(const Tile& tile, const Dense<float>& destination);

}  // namespace radiance::numerics
