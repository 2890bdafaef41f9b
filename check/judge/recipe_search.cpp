#include "recipe_search.hpp"

#include <algorithm>

#include "accept.hpp"
#include "inconclusive.hpp"

namespace radiance {
namespace {

void add_once(std::vector<Recipe>& recipes, const Recipe& recipe) {
  const auto is_same = [&](const Recipe& other) { return std::ranges::is_permutation(other.steps, recipe.steps); };
  if (std::ranges::none_of(recipes, is_same)) recipes.push_back(recipe);
}

// All with ties to even, then all with ties away from zero.
std::vector<Recipe> with_either_tie_rule(const std::vector<Recipe>& recipes) {
  std::vector<Recipe> both = recipes;
  for (const Recipe& recipe : recipes) add_once(both, recipe.with(step::ties_away));
  return both;
}

Recipe nearest(const Trials& trials, const std::vector<Recipe>& recipes) {
  // Counts of noisy rows say little about which recipe is nearer.
  if (recipes.size() == 1 || trials.has_noise()) return recipes.front();
  const Recipe* best = nullptr;
  Index fewest = std::numeric_limits<Index>::max();
  for (const Recipe& recipe : recipes) {
    // A wider bound that admits a few more elements is no nearer.
    const Index most = fewest - fewest / 16 - 1;
    const Index wrong = fewest > 0 ? trials.wrong_in_samples(recipe, most) : 0;
    if (wrong <= most) std::tie(best, fewest) = std::pair(&recipe, wrong);
  }
  return *best;
}

Fit search(Trials& trials, const std::vector<Recipe>& recipes, bool are_open) {
  Fit first = trials.until_wrong(recipes.front(), {}, trials.few_wrong());
  if (first.holds() || first.is_truncated()) return first;
  if (std::optional<Fit> fit = first_fit(trials, recipes, are_open, &first)) return std::move(*fit);
  Recipe best = nearest(trials, recipes);
  if (are_open) best = nearest(trials, with_either_tie_rule({best}));
  const bool is_whole = best.steps == first.recipe.steps && first.comparator->wrong() <= trials.few_wrong();
  return is_whole ? std::move(first) : trials.in_full(best);
}

// The default admits plain arithmetic, so a step that all known recipes have can only loosen a recipe.
Recipe loosened(const Op& op, Recipe recipe) {
  for (const std::string& step : parse_recipe(op, op.recipes.front()).steps) {
    const auto has_it = [&](const std::string& known) { return parse_recipe(op, known).has(step); };
    if (std::ranges::all_of(op.recipes, has_it)) recipe = recipe.with(step);
  }
  return recipe;
}

// Only the test for truncation ends a search before every recipe was tried.
bool may_be_cut_short(const Call& call, const Comparator& comparator) {
  return !comparator.has_noise() && std::ranges::any_of(outputs_of(call), [&](Operand operand) {
    return comparator[operand].basis == Basis::statistical;
  });
}

}  // namespace

std::vector<StepSpec> steps_that_matter(const Call& call) {
  std::vector<StepSpec> steps = common_steps();
  steps.insert(steps.end(), call.op().steps.begin(), call.op().steps.end());
  std::erase_if(steps, [&](const StepSpec& step) { return step.matters && !step.matters(call); });
  return steps;
}

std::vector<Recipe> known_recipes(const Call& call, std::string_view profile) {
  const std::vector<StepSpec> steps = steps_that_matter(call);
  std::vector<Recipe> recipes;
  for (const std::string& text : call.op().recipes) {
    Recipe recipe = parse_recipe(call.op(), text).with(profile);
    std::erase_if(recipe.steps,
                  [&](const std::string& name) { return std::ranges::count(steps, name, &StepSpec::name) == 0; });
    add_once(recipes, recipe);
  }
  return recipes;
}

std::vector<Recipe> allowed_recipes(const Call& call, const JudgeOptions& options) {
  std::vector<Recipe> recipes = options.recipe.empty()
                                    ? known_recipes(call, options.profile)
                                    : std::vector{parse_recipe(call.op(), options.recipe).with(options.profile)};
  const std::vector<Recipe> bases = recipes;
  for (const Recipe& accepted : accepted_recipes(call.op(), options.accept)) {
    for (Recipe base : bases) {
      for (const std::string& step : accepted.steps) base = base.with(step);
      add_once(recipes, base);
    }
    add_once(recipes, loosened(call.op(), accepted).with(options.profile));
  }
  return recipes;
}

std::optional<Fit> first_fit(Trials& trials, const std::vector<Recipe>& recipes, bool are_open, const Fit* failed) {
  for (const Recipe& recipe : are_open ? with_either_tie_rule(recipes) : recipes) {
    // The tie rule makes no difference to noise.
    if (are_open && trials.has_noise() && recipe.has(step::ties_away)) continue;
    // A sigmoid through tanh only widens a bound, so what rules that out rules out both forms.
    const Recipe wider = are_open ? recipe.with(step::tanh_sigmoid) : recipe;
    Fit fit;
    if (failed == nullptr || failed->recipe.steps != recipe.steps) {
      if (!trials.may_fit(wider)) continue;
      fit = trials.until_wrong(recipe);
      if (fit.holds() || fit.is_truncated()) return fit;
    }
    const Index wrong = (fit.comparator ? fit : *failed).comparator->wrong();
    if (wider.steps == recipe.steps || wrong == 0 || trials.has_noise()) continue;
    if (std::optional<Fit> through_tanh = trials.fitting(wider)) return through_tanh;
  }
  return std::nullopt;
}

// Pinning a recipe must not accept more than leaving the choice open does. Yet a stricter recipe can have the wider
// bound, as a proven one has over a long scan. So what fits a pinned recipe must pass the looser judgement too.
Fit best_fit(Trials& trials) {
  const Call& call = trials.call();
  const JudgeOptions& options = trials.options();
  Fit fit = search(trials, allowed_recipes(call, options), options.recipe.empty());
  if (options.recipe.empty() || !fit.holds()) return fit;
  const Recipe looser = loosened(call.op(), fit.recipe);
  if (looser.steps != fit.recipe.steps) {
    Fit other = search(trials, {looser}, false);
    const bool says_more = !why_inconclusive(call, *fit.comparator).empty();
    return !other.holds() || says_more ? std::move(other) : std::move(fit);
  }
  const std::vector<Recipe> known = with_either_tie_rule(known_recipes(call, options.profile));
  const auto place = std::ranges::find_if(
      known, [&](const Recipe& recipe) { return std::ranges::is_permutation(recipe.steps, looser.steps); });
  if (place == known.end() || !may_be_cut_short(call, *fit.comparator)) return fit;
  for (const Recipe& earlier : std::span(known.begin(), place)) {
    if (Fit other = trials.until_wrong(earlier); other.is_truncated()) return other;
  }
  return fit;
}

}  // namespace radiance
