// Tensors that no op describes, as people dump them.
#pragma once

#include "radiance/check/tensor_diff.hpp"

namespace radiance {

/// As compare_tensors, but leading axes of 1 do not count, and f32 that was widened from bf16 on both sides is bf16.
/// `note` is set if either side was widened. Indices are those of `left`.
Difference compare_loose_tensors(const Tensor& left, const Tensor& right, const CompareOptions& options,
                                 std::string& note);

}  // namespace radiance
