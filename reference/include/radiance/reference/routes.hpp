// Structures that send each token to places in a pool. `tokens` is a free axis of that name.
#pragma once

#include "radiance/core/capture.hpp"
#include "radiance/core/op_builder.hpp"

namespace radiance {

Axis declare_page_size(OpBuilder& op);

/// A cache is a state whose first axes are `blocks` and `page_size`. Blocks that no token writes must keep their bits.
struct CacheRows {
  Axis blocks;
  Axis page_size;
  Operand slot;
};
CacheRows declare_cache_slots(OpBuilder& op, Axis tokens);

/// The operands ids and expert_map. Every operand whose first axis is `experts` is a pool.
Operand declare_expert_ids(OpBuilder& op, Axis tokens, Axis choices, Axis experts);
/// The place in those pools of each entry of ids, or -1.
std::vector<double> local_experts(const Capture& capture);

}  // namespace radiance
