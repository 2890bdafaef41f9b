// A graph as a frame asks for it: with leeway, with a gain, without some terms, or only in part.
#pragma once

#include "radiance/core/graph.hpp"
#include "radiance/reference/frame.hpp"

namespace radiance {

/// Nothing if the frame asks for the graph as it is. Else `wanted` is changed to name nodes of the result.
std::optional<Graph> varied(const Graph& graph, const Frame& frame, std::vector<Expectation>& wanted);

}  // namespace radiance
