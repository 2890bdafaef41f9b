// The host gate, which its fusion starts with too.
#pragma once

#include "../quant/quantize.hpp"

namespace radiance::selftest {

struct GateKnobs {
  Math math;
  bool narrows_activation = false;
  bool takes_tanh_from_exp = false;
  // Faults.
  bool overflows = false;  ///< sigmoid(x) is exp(x) / (1 + exp(x)).
  bool narrows_sigmoid = false;
  Index tile = 1;  ///< Channels after the last whole tile are left out.
};

Rows gated_rows(const Host& host, const GateKnobs& knobs);

}  // namespace radiance::selftest
