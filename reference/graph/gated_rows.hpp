// Norms and gates end in products of operands, their activations, and a factor for each row or column. A first pass
// takes those in f32, and only the outputs that it leaves in doubt get balls.
#pragma once

#include "output.hpp"

namespace radiance {

/// False, having expected nothing, if the output has another form or is too small to gain.
bool expect_if_gated_rows(Frame& frame, const Graph& graph, const Output& output, Arithmetic arithmetic);

}  // namespace radiance
