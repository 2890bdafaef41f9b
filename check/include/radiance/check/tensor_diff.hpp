#pragma once

#include "radiance/check/verdict.hpp"
#include "radiance/core/usage.hpp"

namespace radiance {

/// One element on both sides of a comparison.
struct ElementPair {
  Shape index;
  std::string place;
  double left = 0;
  double right = 0;
};

/// How one tensor differs from another. Errors are left minus right, relative to right, over pairs that are both
/// finite.
struct Difference {
  std::string name;
  std::string mismatch;         ///< Why the two could not be lined up. Nothing else is then filled in.
  Format format = Format::f32;  ///< In which ULPs are counted: the coarser of the two.
  Index compared = 0;
  Index differing = 0;
  Index beyond_limit = 0;
  Index nan_mismatches = 0;  ///< NaN against a number, which is beyond every limit.
  std::uint64_t ulps = 0;    ///< The largest, as are the next two.
  double absolute = 0;
  double relative = 0;
  double relative_l2 = 0;
  double bias = 0;                   ///< The mean signed error.
  std::optional<ElementPair> first;  ///< Of those beyond the limit.
  std::optional<ElementPair> worst;
  std::vector<Index> ulp_histogram;  ///< As in OutputSummary.
  CellMap heat;
  CellMap map;  ///< Elements beyond the limit per cell.

  bool matches() const { return mismatch.empty() && beyond_limit == 0; }
};

struct CompareOptions {
  /// If absent, the bits must agree; between different formats, the values. Integers must always be equal.
  std::optional<Index> max_ulp;
  /// Whether to fill in heat maps.
  bool detail = false;
};

/// Elements that are free in `usage` are left out. The result does not depend on the thread count.
Difference compare_tensors(const Tensor& left, const Tensor& right, const CompareOptions& options = {},
                           const Usage& usage = {});

}  // namespace radiance
