// The values that quantisers are tried on.
#pragma once

#include "../common.hpp"

namespace radiance::ops {

/// How many channels share a scale. 0 if all do.
Index group_channels(const Settings& params);
Format codes_format(const Settings& settings);

/// Groups of distinct sizes, with midpoints between codes if exact, and zeros or tiny values if hostile.
void fill_quantized_values(Draw& draw, std::span<double> row);
/// Small enough that some values pass the largest code. A fusion's values are of about unit size.
Fill fill_static_scale(bool is_fused);

}  // namespace radiance::ops
