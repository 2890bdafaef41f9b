// What the ops that choose the largest logits share.
#pragma once

#include "../common.hpp"

namespace radiance::ops {

/// Hostile rows tie at the top and at the last of `count` choices, are constant or peaked, or hold NaN or -inf.
Fill fill_logits(const std::function<Index(const Draw&)>& count);

inline Expression has_nan(Expression rows) { return max(elementwise(Kind::is_nan, {rows})); }

/// A first pass on the stored bits. It says yes only if each row's choices are distinct and finite, and every other
/// logit is a number that is no larger.
bool chose_largest(const Frame& frame, Operand logits, Operand choices);

/// A first pass too, for one choice in each row: the kernel's if it is right, and else the first of the largest.
/// Nothing unless each row's largest logit is finite. Under a focus, other rows keep the kernel's.
std::optional<Tensor> largest_of_rows(const Frame& frame, Operand logits, Operand choices, bool takes_lowest);

/// [rows, choices, candidates]: 1 where a candidate's value equals that of the choice.
Expression equals_chosen(Expression values, Expression chosen);
/// The choices, if ties among `equals` go to the lowest position.
Expression lowest_of_equals(Expression equals, Expression chosen);

}  // namespace radiance::ops
