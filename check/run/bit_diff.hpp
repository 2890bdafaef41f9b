#pragma once

#include "radiance/check/verdict.hpp"
#include "radiance/core/call.hpp"

namespace radiance {

/// Visits the position, in C order, of each element of an output on which two calls of one shape disagree. It leaves
/// out free pad rows, elements that neither call changed, and NaNs that differ only in their payload.
void for_each_difference(const Call& left, const Call& right, Operand operand, const std::function<void(Index)>& visit);

/// One finding for each output that differs. `sides` reads as "between `sides`".
std::vector<Finding> differing_outputs(const Call& left, const Call& right, const std::string& kind,
                                       std::string_view sides);

/// The value of a dense tensor at a position in C order.
double value_at(const Tensor& dense, Index position);

}  // namespace radiance
