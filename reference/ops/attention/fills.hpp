// What the attention ops share, and their values. The choice `scores` says how queries and keys meet.
#pragma once

#include "radiance/core/op_builder.hpp"

namespace radiance::ops::attention_fills {

void declare_scores(OpBuilder& op);
Axis declare_head_size(OpBuilder& op);
Param declare_lse_base(OpBuilder& op);
/// What the codes of an FP8 operand are multiplied by. The condition's setting names that operand's format.
Operand declare_scale(OpBuilder& op, const std::string& name, Axis one, const Condition& present);

/// These take rows of one head. A key's or value's position is its own, and a query's that of its token's key.
void query(Draw& draw, std::span<double> row);
void key(Draw& draw, std::span<double> row);
void value(Draw& draw, std::span<double> row);

/// A new key or value, on its way into the cache.
void to_cache(Draw& draw, std::span<double> row);
void sink(Draw& draw, std::span<double> row);

}  // namespace radiance::ops::attention_fills
