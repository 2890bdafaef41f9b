// The host rotation, which qk_norm_rope ends with too.
#pragma once

#include "../../subjects/op_file.hpp"

namespace radiance::selftest {

struct RopeKnobs {
  bool narrows_table = false;
  bool rounds_products = false;
  bool fuses_a = false;               ///< The products of a stay unrounded.
  bool computes_frequencies = false;  ///< Each is as far off as repeated multiplication can leave it.
  // Faults.
  bool narrows_angles = false;
  Index position_mask = -1;
  bool pairs_across_the_head = false;  ///< neox pairs i with i + head_size / 2.
  bool reuses_new_a = false;
};

/// Rotates each head of q and k in place, after `prepare` has had it.
using Prepare = std::function<std::vector<float>(std::string_view operand, std::vector<float> head)>;
void rotate_heads(const Host& host, const RopeKnobs& knobs, const Prepare& prepare = {});

inline Narrowing without_table() { return {{"frequencies", {"yes"}}}; }

}  // namespace radiance::selftest
