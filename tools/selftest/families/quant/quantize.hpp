// The host quantiser, which the fusions end with too.
#pragma once

#include "../../subjects/op_file.hpp"

namespace radiance::selftest {

struct QuantKnobs {
  float least_amax = 0;
  bool floors_scale = false;
  bool uses_lowest_code = false;
  bool multiplies_by_reciprocal = false;
  bool takes_logarithm = false;
  // Faults.
  bool guards_zero = true;
  bool clamps = true;
  bool ignores_negatives = false;
  bool swaps_nibbles = false;
  bool narrows_scale = false;  ///< Codes come from the scale in bf16, though it is stored in f32.
  bool narrows_quotient = false;
  bool ignores_column_padding = false;
  Index amax_lanes = 1 << 30;  ///< Only so many of a group's channels reach its maximum.
};

using Rows = std::vector<std::vector<float>>;
void write_quantized(const Host& host, const Rows& rows, const QuantKnobs& knobs);

/// Of a fusion. `narrows` rounds its rows to the format of the activations before they are quantised.
template <class RowKnobs>
struct FusedKnobs {
  RowKnobs rows;
  QuantKnobs quant;
  bool narrows = false;
};
void write_fused(const Host& host, Rows rows, Format activations, bool narrows, const QuantKnobs& knobs);
void write_rows(const View& out, const Rows& rows);

/// The trials of the steps that every quantising op has.
template <class Knobs>
void add_quantizer_steps(const Variants<Knobs>& op) {
  const Narrowing tiny{
      {"values", {"hostile"}}, {"dtype", {"bf16"}}, {"scale_rule", {"amax"}}, {"static_scale", {"no"}}};
  op.step("floor-amax", {.quant = {.least_amax = 1e-10F}}, {.quant = {.least_amax = 1e-4F}}).narrowing = tiny;
  op.step("floor-scale", {.quant = {.floors_scale = true}}, {.quant = {.least_amax = 0.1F}}).narrowing = tiny;
  op.step("lowest-code", {.quant = {.uses_lowest_code = true}}, {}).narrowing = {{"codes_dtype", {"i8"}},
                                                                                 {"static_scale", {"yes"}}};
}

/// And those that every fusion has, with the faults of the seam.
template <class Knobs>
void add_fusion_subjects(const Variants<Knobs>& op) {
  op.fault(Kind::zero, "zero-group-divides-by-zero", {.quant = {.guards_zero = false}});
  op.fault(Kind::rounding, "codes-truncated", {}, {.rounding = Rounding::toward_zero});
  op.fault(Kind::wave, "maximum-of-one-wave", {.quant = {.amax_lanes = 64}});
  op.step("narrow-before-quantize", {.narrows = true}, {});
  add_quantizer_steps(op);
}

}  // namespace radiance::selftest
