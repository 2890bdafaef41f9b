// The host RMS norm, which the fusions start with too.
#pragma once

#include "../quant/quantize.hpp"

namespace radiance::selftest {

struct NormKnobs {
  Dot dot = in_lanes;
  Math math;
  bool narrows_residual = false;
  bool narrows_normalized = false;
  // Faults.
  bool narrows_gain = false;
  bool stores_residual = true;
  bool adds_eps_outside = false;
  Index mean_tile = 1;  ///< The mean is over the length, padded to a multiple of this.
};

/// `format` is that of the activations.
std::vector<float> rms_normalized(const Host& host, std::vector<float> row, const std::vector<float>& weight,
                                  Format format, const NormKnobs& knobs);
/// Updates the residual too.
Rows rms_normalized_rows(const Host& host, const NormKnobs& knobs);

}  // namespace radiance::selftest
