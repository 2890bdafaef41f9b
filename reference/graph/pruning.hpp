#pragma once

#include "evaluator.hpp"

namespace radiance {

/// A scatter needs all that it is given, even for one row of its result, as the sum of a call's experts does. This is
/// the graph less the concatenated parts that miss the target, with the target's number in it; or nothing, if none do.
std::optional<std::pair<Graph, int>> without_missing_parts(Frame& frame, const Graph& graph, const Target& target,
                                                           Arithmetic arithmetic);

}  // namespace radiance
