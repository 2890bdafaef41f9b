#include <numeric>

#include "../../subjects/op_file.hpp"

namespace radiance::selftest {
namespace {

struct Knobs {
  bool keeps_ties = false;
  bool prefers_high = false;  ///< Where the call leaves ties open.
  bool sums_the_tail = false;
  // Faults.
  Index extra_k = 0;
  bool drops_the_crossing = false;  ///< The entry that takes the mass past p.
  bool renormalizes = true;
  bool narrows_masses = false;
  float mask = -HUGE_VALF;
};

// `sorted` falls, and its first `survivors` are left by top-k.
Index nucleus_size(const std::vector<float>& sorted, Index survivors, float p, const Knobs& knobs) {
  std::vector<float> masses(sorted.begin(), sorted.begin() + (knobs.renormalizes ? survivors : std::ssize(sorted)));
  for (float& mass : masses) mass = std::exp(mass - sorted[0]);
  const float total = std::accumulate(masses.begin(), masses.end(), 0.0F);
  float sum = 0;
  Index count = 0;
  if (knobs.sums_the_tail) {
    for (count = survivors; count > 1 && (sum += masses[count - 1] / total) <= 1 - p;) --count;
    return count;
  }
  while (count < survivors && sum < p) {
    sum += masses[count++] / total;
    if (knobs.narrows_masses) sum = narrowed(sum, Format::bf16);
  }
  return std::max<Index>(count - (knobs.drops_the_crossing && sum > p ? 1 : 0), 1);
}

void mask_rows(const Host& host, const Knobs& knobs) {
  const View logits = host["logits"];
  for (Index token = 0; token < logits.size(0); ++token) {
    std::vector<float> row = logits.row({token});
    if (std::ranges::any_of(row, [](float logit) { return std::isnan(logit); })) continue;
    std::vector<Index> order(row.size());
    std::iota(order.begin(), order.end(), 0);
    if (knobs.prefers_high && host.word("ties") == "any") std::ranges::reverse(order);
    std::ranges::stable_sort(order, std::greater(), [&](Index i) { return row[i]; });
    std::vector<float> sorted(row.size());
    std::ranges::transform(order, sorted.begin(), [&](Index i) { return row[i]; });
    Index count = std::ssize(row);
    if (host.has("k")) count = std::min(count, host["k"].integer(token) + knobs.extra_k);
    while (knobs.keeps_ties && count < std::ssize(row) && sorted[count] == sorted[count - 1]) ++count;
    if (host.has("p")) count = nucleus_size(sorted, count, host["p"](token), knobs);
    for (const Index i : std::span(order).subspan(count)) row[i] = knobs.mask;
    logits.set_row({token}, row);
  }
}

}  // namespace

namespace files {

void top_k_top_p(OpFile& file) {
  const Variants<Knobs> op(file, mask_rows);
  op.legal("torch", {.keeps_ties = true, .prefers_high = true, .sums_the_tail = true});

  op.fault(Kind::select, "one-more-than-k", {.extra_k = 1});
  op.fault(Kind::select, "crossing-entry-dropped", {.drops_the_crossing = true});
  op.fault(Kind::scale, "top-p-ignores-top-k", {.renormalizes = false});
  op.fault(Kind::precision, "mass-summed-in-bf16", {.narrows_masses = true});
  op.fault(Kind::mask, "finite-mask", {.mask = -1e4F});
  op.fault(Kind::contract, "ties-ignored", {.prefers_high = true},
           {.launcher = [](Launch& launch) { launch.params["ties"] = "any"; }});

  op.step("keep-ties", {.keeps_ties = true}, {});
}

}  // namespace files
}  // namespace radiance::selftest
