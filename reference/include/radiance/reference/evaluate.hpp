#pragma once

#include "radiance/core/call.hpp"
#include "radiance/core/recipe.hpp"

namespace radiance {

/// The reference's values as whole f64 tensors, by output name. What the op leaves unspecified is NaN.
struct Evaluation {
  Tensors mid;
  Tensors radius;        ///< The proven one. NaN under a noise envelope, which bounds no single element.
  Tensors high_nibbles;  ///< Of a packed output, whose `mid` and `radius` are those of its low nibbles.
};

/// Judging never builds these; they serve callers who want the truth itself.
Evaluation evaluate(const Call& call, const Recipe& recipe = {});

}  // namespace radiance
