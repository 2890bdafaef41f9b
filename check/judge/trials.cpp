#include "trials.hpp"

#include <algorithm>

#include "inconclusive.hpp"
#include "tensor_tests.hpp"

namespace radiance {
namespace {

constexpr Index endless = std::numeric_limits<Index>::max();
// In output elements. A smaller call is hardly more than its part in focus, unless an input is large.
constexpr Index least_focused = 1 << 12;
constexpr Index large_input = 1 << 18;
constexpr Index least_sampled = 1 << 17;
constexpr std::size_t most_suspects = 3;

}  // namespace

Trials::Trials(const Call& call, const JudgeOptions& options) : call_(call), options_(options) {
  for (const Operand operand : outputs_of(call)) elements_ += call.output(operand)->size();
  has_large_input_ =
      std::ranges::any_of(call.capture().inputs, [](const auto& input) { return input.second.size() >= large_input; });
}

// First passes settle clear passes. What they leave open is judged again in fp64, and noise near its limit with an
// accurate estimate. That is slow, so it starts where the noise was too large.
std::unique_ptr<Comparator> Trials::attempt(const Recipe& recipe, const Variation& variation, Index most_wrong) const {
  const auto run = [&](Effort effort, Variation asked, Index most) {
    asked.is_hasty = is_hasty_;
    asked.memory = &memory_;
    auto comparator = std::make_unique<Comparator>(call_, recipe.rounding(), most);
    Frame frame(call_, recipe, *comparator, effort, asked);
    call_.op().reference(frame);
    return comparator;
  };
  // A ULP limit is measured from the fp64 midpoints, and first passes know of no gain.
  const bool screens = options_.first_passes && !options_.max_ulp && variation.gains.empty();
  auto comparator = run(screens ? Effort::screen : Effort::exact, variation, most_wrong);
  const auto is_open = [&] {
    return comparator->wrong() == 0 ? needs_exact_figures(call_, *comparator) : call_.op().has_narrow_first_pass;
  };
  if (screens && (comparator->left_f32_range() || is_open())) comparator = run(Effort::exact, variation, most_wrong);
  if (!comparator->is_statistical_close_call()) return comparator;
  Variation worst = variation;
  worst.focus = comparator->worst_place();
  if (worst.focus && !variation.focus && elements_ >= least_sampled && run(Effort::thorough, worst, 0)->wrong() > 0)
    return comparator;
  return run(Effort::thorough, variation, most_wrong);
}

Fit Trials::fit(const Recipe& recipe, const Variation& variation, Index most_wrong) const {
  Fit fit{recipe, attempt(recipe, variation, most_wrong)};
  const auto truncated = [&] { return attempt(recipe.with(step::truncate), variation, endless); };
  if (fit.comparator->wrong() == 0) fit.whole_tensor = tensor_findings(call_, recipe, *fit.comparator, truncated);
  return fit;
}

bool Trials::may_fit(const Recipe& recipe, Variation variation) const {
  return std::ranges::all_of(suspects_, [&](const Focus& suspect) {
    variation.focus = suspect;
    const Fit part = fit(recipe, variation, 0);
    return part.holds() || part.is_truncated();
  });
}

bool Trials::may_tell(const Recipe& recipe) const {
  return std::ranges::all_of(
      suspects_, [&](const Focus& suspect) { return why_inconclusive(call_, *attempt(recipe, {suspect}, 0)).empty(); });
}

Fit Trials::until_wrong(const Recipe& recipe, const Variation& variation, Index most_wrong) {
  Fit whole = fit(recipe, variation, most_wrong);
  if (!whole.holds()) remember(whole);
  return whole;
}

std::optional<Fit> Trials::fitting(const Recipe& recipe, const Variation& variation) {
  if (!may_fit(recipe, variation)) return std::nullopt;
  Fit whole = until_wrong(recipe, variation);
  return whole.holds() ? std::optional(std::move(whole)) : std::nullopt;
}

Fit Trials::in_full(const Recipe& recipe) { return until_wrong(recipe, {}, endless); }

// Another recipe's outputs reach this count within a small share of the call.
Index Trials::few_wrong() const { return has_large_input_ ? std::max<Index>(elements_ >> 12, 256) : 0; }

// What only a whole tensor shows is spread all over it.
void Trials::remember(const Fit& failed) {
  has_noise_ |= failed.comparator->has_noise();
  if (elements_ < least_focused && !has_large_input_) return;
  const Focus place = failed.comparator->worst_place().value_or(sample(0.5));
  std::erase_if(suspects_,
                [&](const Focus& other) { return other.share == place.share && other.index == place.index; });
  suspects_.insert(suspects_.begin(), place);
  if (suspects_.size() > most_suspects) suspects_.pop_back();
}

Focus Trials::sample(double share) const {
  const std::vector<Operand> outputs = outputs_of(call_);
  const auto computed =
      std::ranges::find(outputs, Direction::output, [&](Operand each) { return call_.op()[each].direction; });
  Focus focus{share, computed != outputs.end() ? *computed : outputs.front()};
  for (const Index extent : call_.output(focus.operand)->shape)
    focus.index.push_back(static_cast<Index>(share * static_cast<double>(extent)));
  return focus;
}

std::vector<std::optional<Focus>> Trials::samples() const {
  if (elements_ < least_sampled) return {std::nullopt};
  return {sample(1.0 / 6), sample(0.5), sample(5.0 / 6)};
}

Index Trials::wrong_in_samples(const Recipe& recipe, Index most) const {
  Index wrong = 0;
  const bool has_costly_outputs = has_large_input_ && elements_ < least_sampled;
  for (const std::optional<Focus>& focus : has_costly_outputs ? std::vector{std::optional(sample(0.5))} : samples()) {
    if (wrong <= most) wrong += attempt(recipe, {focus}, most - wrong)->wrong();
  }
  return wrong;
}

bool Trials::samples_fit(const Recipe& recipe, Variation variation) const {
  return std::ranges::all_of(samples(), [&](const std::optional<Focus>& focus) {
    variation.focus = focus;
    return fit(recipe, variation, 0).holds();
  });
}

}  // namespace radiance
