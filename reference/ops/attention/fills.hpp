// Values for attention. The choice `scores` says how queries and keys meet.
#pragma once

#include "radiance/core/op_builder.hpp"

namespace radiance::ops::attention_fills {

void declare_scores(OpBuilder& op);

/// These take rows of one head. A key's or value's position is its own, and a query's that of its token's key.
void query(Draw& draw, std::span<double> row);
void key(Draw& draw, std::span<double> row);
void value(Draw& draw, std::span<double> row);

/// What the codes of an FP8 operand are multiplied by. 1 if the operand, whose format the setting names, has no codes.
Fill scale(std::string format_setting);
void sink(Draw& draw, std::span<double> row);

}  // namespace radiance::ops::attention_fills
