#include "tensor_tests.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "inconclusive.hpp"

namespace radiance {
namespace {

// The wide interval of a long sum can hide a truncated output, but truncation has a signature that accumulated error
// cannot forge: half the outputs are misrounded, and nearly all are the exact value cut short. An accumulator that
// drifts toward zero gives the same only if its drift is half a ULP everywhere, which cannot hold over three binades.
bool may_be_truncated(const Tensor& output, const Comparison& compared) {
  const Screen& screen = compared.screen;
  return compared.stragglers.expected > 0 && output.element_bytes() == 2 && screen.misrounded >= 24 &&
         screen.misrounded >= screen.inexact / 4 && screen.largest_misrounded >= 8 * screen.smallest_misrounded;
}

std::string truncation(const Screen& rounded, const Screen& truncated) {
  if (truncated.misrounded > rounded.misrounded / 20) return "";
  return fmt::format("{} outputs are misrounded, but only {} differ from the truncated value: the output is truncated",
                     rounded.misrounded, truncated.misrounded);
}

// A right kernel's count of stragglers is at most Poisson with the expected mean m, which passes 2 m + 6 sqrt(m) + 10
// with probability below 1e-12. Repeated rows err alike, so equal values count once.
std::string excess(const Stragglers& stragglers) {
  const std::size_t count = std::set(stragglers.values.begin(), stragglers.values.end()).size();
  const double limit = 2 * stragglers.expected + 6 * std::sqrt(stragglers.expected) + 10;
  if (static_cast<double>(count) <= limit) return "";
  return fmt::format(
      "{} outputs are further off than f32 accumulation typically leaves them, where these inputs explain {:.0f} "
      "at most: some partial result has too few bits",
      count, limit);
}

// Noise has no direction, so a gain far below it still shows in the mean over many rows. Each group counts as one row
// whose whole variance lies along the reference, and the mean may stray by six such deviations beyond the bias.
std::string gain(const Comparison& compared) {
  double sum = 0;
  double weight = 0;
  for (const GainGroup& group : compared.gains) {
    if (group.rows == 0) continue;
    sum += group.weighted_sum / group.rows;
    weight += group.weight / group.rows;
  }
  if (weight == 0) return "";
  const double limit = compared.gain_bias + 6 / std::sqrt(weight);
  if (std::abs(sum / weight) <= limit) return "";
  return fmt::format("the outputs are {:.2f}% too {} on average, where rounding explains {:.2f}%: a wrong scale{}",
                     100 * std::abs(sum / weight), sum < 0 ? "small" : "large", 100 * limit,
                     sum < 0 ? ", or truncation" : "");
}

// One more rounding is below the noise, but it leaves a mark of its own.
std::string lost_bits(const Comparison& compared) {
  if (compared.fine_values < 256 || compared.coarse_values < compared.fine_values) return "";
  return "it is f32, but its every value is a bf16: it passed through bf16, or was widened for saving and needs the "
         "dtype bf16";
}

}  // namespace

// Truncation is found only if it leaves at most one misrounded output in 20. A rough comparison counts the outputs for
// which it certainly fails, and all true stragglers, but it may allow for too few of those. It may also take telling
// outputs for blind ones.
bool needs_exact_figures(const Call& call, const Comparator& comparator) {
  const bool is_inconclusive = !why_inconclusive(call, comparator).empty();
  return std::ranges::any_of(outputs_of(call), [&](Operand operand) {
    const Comparison& output = comparator[operand];
    const bool may_hide_truncation = output.basis == Basis::statistical && output.screen.inexact > 0 &&
                                     20 * output.screen.untruncated <= static_cast<double>(output.covered);
    return output.is_rough &&
           (may_hide_truncation || is_inconclusive || !excess(output.stragglers).empty() || !gain(output).empty());
  });
}

std::vector<Finding> tensor_findings(const Call& call, const Recipe& recipe, const Comparator& comparator,
                                     const std::function<std::unique_ptr<Comparator>()>& truncated) {
  std::vector<Finding> findings;
  for (const Operand operand : outputs_of(call)) {
    const Comparison& output = comparator[operand];
    const auto add = [&](const std::string& kind, const std::string& summary) {
      if (!summary.empty()) findings.push_back({kind, call.op()[operand].name, summary, Basis::statistical});
      return !summary.empty();
    };
    if (!recipe.has(step::truncate) && !recipe.has(step::coarse) && may_be_truncated(*call.output(operand), output) &&
        add("truncation", truncation(output.screen, (*truncated())[operand].screen)))
      continue;
    add("rounding", excess(output.stragglers));
    add("gain", gain(output));
    add("rounding", lost_bits(output));
    for (const auto& [kind, summary] : output.reports) add(kind, summary);
  }
  return findings;
}

}  // namespace radiance
