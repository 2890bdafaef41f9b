// Norms, gates and rotations end in products of operands, their activations, and a factor for each row or column. A
// first pass takes those in f32, and only the outputs that it leaves in doubt get balls.
#pragma once

#include "output.hpp"

namespace radiance {

/// Gives back the outputs that have another form or are too small to gain, of which it expects nothing.
std::vector<Output> expect_gated_rows(Frame& frame, const Graph& graph, std::vector<Output> outputs,
                                      Arithmetic arithmetic);

}  // namespace radiance
