// Cuts a call that carries its graph. Nothing says which of its axes belong together, so all those of one size are
// taken to. That is a guess, which the caller tests against the reference.
#pragma once

#include "radiance/core/capture.hpp"
#include "radiance/core/region.hpp"

namespace radiance::cli {

/// Keeps `window` of every axis that has this size.
Tensors cut_extent(const Tensors& tensors, Index size, Span window);
/// Throws an InputError if the graph does not fit the smaller tensors.
Capture cut_extent(Capture capture, Index size, Span window);

}  // namespace radiance::cli
