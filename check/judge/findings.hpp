// Puts a tally into words.
#pragma once

#include "comparator.hpp"

namespace radiance {

OutputSummary summarise(const std::string& operand, const OutputTally& tally, Index checked);
std::vector<Finding> findings_of(const Call& call, Operand operand, const OutputTally& tally);

}  // namespace radiance
