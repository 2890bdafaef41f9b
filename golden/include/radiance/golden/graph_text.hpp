// A traced function's graph as JSON, without its constants. docs/capture-format.md describes it.
#pragma once

#include "radiance/core/graph.hpp"

namespace radiance {

std::string to_text(const Graph& graph);
/// Throws an InputError unless the text is that of a well-formed graph.
Graph parse_graph(std::string_view text);

}  // namespace radiance
