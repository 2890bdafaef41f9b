// Puts a comparison into words.
#pragma once

#include "comparator.hpp"

namespace radiance {

OutputSummary summarise(const std::string& operand, const Comparison& compared, Index checked);
std::vector<Finding> findings_of(const Call& call, Operand operand, const Comparison& compared);

}  // namespace radiance
