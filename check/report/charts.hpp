// The pictures of the HTML report, each an inline SVG.
#pragma once

#include "radiance/check/report.hpp"

namespace radiance {

/// Each cell's largest distance in ULPs.
std::string ulp_map_chart(const CellMap& map);
/// The number of wrong elements in each cell.
std::string fault_map_chart(const CellMap& map);
std::string ulp_histogram_chart(const std::vector<Index>& histogram);
/// The least margin by layer and step; for a comparison, where the sides differ. Empty if no result has a step.
std::string timeline_chart(const Report& report);

}  // namespace radiance
