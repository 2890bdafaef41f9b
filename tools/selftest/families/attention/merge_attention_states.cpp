#include <numbers>

#include "../../subjects/op_file.hpp"

namespace radiance::selftest {
namespace {

struct Knobs {
  Math math;
  bool subtracts_lse = false;  ///< In place of a division.
  // Faults.
  bool subtracts_maximum = true;
  bool guards_all_empty = true;
  bool knows_plus_infinity = true;
  bool narrows_weights = false;
};

void merge_row(const Host& host, const Knobs& knobs, Index token, Index head) {
  const View outs = host["outs"], lses = host["lses"];
  const float unit = host.word("lse_base") == "2" ? std::numbers::ln2_v<float> : 1;
  std::vector<float> logs(outs.size(0)), sums(outs.size(3));
  for (Index part = 0; part < outs.size(0); ++part) {
    logs[part] = lses(part, head, token) * unit;
    if (logs[part] == HUGE_VALF && knobs.knows_plus_infinity) logs[part] = -HUGE_VALF;
  }
  const float top = knobs.subtracts_maximum ? std::ranges::max(logs) : 0;
  const bool is_empty = knobs.guards_all_empty && std::ranges::max(logs) == -HUGE_VALF;
  float total = 0;
  for (const float log : logs) total += knobs.math.exp(log - top);
  const float lse = is_empty ? -HUGE_VALF : top + std::log(total);
  for (Index part = 0; part < outs.size(0) && !is_empty; ++part) {
    if (logs[part] == -HUGE_VALF && host.word("empty_outs") == "any" && knobs.guards_all_empty) continue;
    const float weight =
        knobs.subtracts_lse ? knobs.math.exp(logs[part] - lse) : knobs.math.exp(logs[part] - top) / total;
    for (Index i = 0; i < outs.size(3); ++i)
      sums[i] += host.narrowed_if(knobs.narrows_weights, weight, outs.format()) * outs(part, token, head, i);
  }
  host["out"].set_row({token, head}, sums);
  if (host.has("lse")) host["lse"].set({head, token}, lse / unit);
}

void merge(const Host& host, const Knobs& knobs) {
  const Index heads = host["out"].size(1);
  for (Index row = 0; row < host["out"].size(0) * heads; ++row) merge_row(host, knobs, row / heads, row % heads);
}

}  // namespace

namespace files {

void merge_attention_states(OpFile& file) {
  const Variants<Knobs> op(file, merge);
  op.legal("fast-and-without-division", {.math = fast_math(), .subtracts_lse = true});

  op.fault(Kind::range, "without-maximum", {.subtracts_maximum = false});
  op.fault(Kind::zero, "all-empty-gives-nan", {.guards_all_empty = false},
           {.launcher = [](Launch& l) { l.params["empty_outs"] = "finite"; }});
  op.fault(Kind::contract, "plus-infinity-not-empty", {.knows_plus_infinity = false});
  op.fault(Kind::precision, "16-bit-weights", {.narrows_weights = true});
  op.fault(Kind::nanmask, "empty-part-times-zero", {},
           {.launcher = [](Launch& l) { l.params["empty_outs"] = "finite"; }});
  op.fault(Kind::contract, "base-ignored", {}, {.launcher = [](Launch& l) { l.params["lse_base"] = "e"; }});
  op.fault(Kind::stride, "lses-assumed-dense", {}, {.launcher = [](Launch& l) { assume_dense(l, "lses"); }});
}

}  // namespace files
}  // namespace radiance::selftest
