#pragma once

#include "output.hpp"

namespace radiance {

/// An output that is one product of two operands, with perhaps a rounding and a bias after it, has exact terms. So its
/// sums are followed stretch by stretch, for the tighter radii of LongDot. Returns false for any other output.
bool expect_if_linear_layer(Frame& frame, const Graph& graph, const Output& output);

}  // namespace radiance
