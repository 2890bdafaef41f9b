#pragma once

#include "radiance/core/settings.hpp"

namespace radiance {

class Graph;

using Tensors = std::map<std::string, Tensor, std::less<>>;

/// What stands in for the slots that a capture left out of a state pool.
struct PoolRest {
  std::vector<Index> kept_slots;  ///< The original index of each slot that was kept.
  std::string checksum_before;    ///< Of all the other slots. Opaque: only equality matters.
  std::string checksum_after;
};

/// One recorded call, by name and not yet checked against its op.
struct Capture {
  std::string op;
  Settings params;
  Settings meta;
  Tensors inputs;  ///< An output's name here gives its earlier contents.
  Tensors outputs;
  std::map<std::string, Shape, std::less<>> strides;  ///< As the kernel saw them, by operand.
  std::map<std::string, PoolRest, std::less<>> pool_rests;
  std::shared_ptr<const Graph> graph;  ///< If set, the call is judged by this, and `op` is only its name.
};

}  // namespace radiance
