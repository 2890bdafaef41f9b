// Tests over a whole output, for faults that leave each single element plausible.
#pragma once

#include "comparator.hpp"

namespace radiance {

/// Whether a first pass has left one of these tests open.
bool needs_exact_figures(const Call& call, const Comparator& comparator);

/// `truncated` compares the outputs again, as if they had been truncated.
std::vector<Finding> tensor_findings(const Call& call, const Recipe& recipe, const Comparator& comparator,
                                     const std::function<std::unique_ptr<Comparator>()>& truncated);

}  // namespace radiance
