// The statistical tier, for graphs whose proven radius outgrows the signal. docs/numerics.md explains it.
#pragma once

#include "output.hpp"

namespace radiance {

/// A sum of bounded errors passes this many deviations with probability below 2 e^(-z^2 / 2) = 5e-11.
inline constexpr double plausible_deviations = 7;

/// Whether a right kernel may round to 16 bits somewhere, or sums so many terms that the radius says little.
bool needs_statistics(const Graph& graph);

/// Judges each element by its plausible radius, each row by its noise, and each output by its gain.
void expect_statistically(Frame& frame, const Graph& graph, const std::vector<Output>& outputs, Arithmetic arithmetic);

}  // namespace radiance
