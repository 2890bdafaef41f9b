#include "recipe_search.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "inconclusive.hpp"
#include "tensor_tests.hpp"

namespace radiance {
namespace {

constexpr Index endless = std::numeric_limits<Index>::max();

// First passes settle clear passes. What they leave open is judged again in fp64, and noise near its limit with an
// accurate estimate.
std::unique_ptr<Comparator> attempt(const Call& call, const JudgeOptions& options, const Recipe& recipe,
                                    Index most_wrong, bool locates = false) {
  const auto run = [&](Effort effort) {
    auto comparator = std::make_unique<Comparator>(call, recipe.rounding(), most_wrong, locates);
    Frame frame(call, recipe, *comparator, effort);
    call.op().reference(frame);
    return comparator;
  };
  // A ULP limit is measured from the fp64 midpoints.
  const bool screens = options.first_passes && !options.max_ulp;
  auto comparator = run(screens ? Effort::screen : Effort::exact);
  if (comparator->left_f32_range() || (comparator->wrong() == 0 && needs_exact_figures(call, *comparator)))
    comparator = run(Effort::exact);
  return comparator->is_statistical_close_call() ? run(Effort::thorough) : std::move(comparator);
}

std::vector<StepSpec> steps_that_matter(const Call& call) {
  std::vector<StepSpec> steps = common_steps();
  steps.insert(steps.end(), call.op().steps.begin(), call.op().steps.end());
  std::erase_if(steps, [&](const StepSpec& step) { return step.matters && !step.matters(call); });
  return steps;
}

// All with ties to even, then all with ties away from zero.
std::vector<Recipe> known_recipes(const Call& call, std::string_view profile) {
  const std::vector<StepSpec> steps = steps_that_matter(call);
  std::vector<Recipe> recipes;
  for (const std::string_view ties : {std::string_view(), step::ties_away}) {
    for (const std::string& text : call.op().recipes) {
      Recipe recipe = parse_recipe(call.op(), text).with(ties).with(profile);
      std::erase_if(recipe.steps,
                    [&](const std::string& name) { return std::ranges::count(steps, name, &StepSpec::name) == 0; });
      if (std::ranges::count(recipes, recipe.steps, &Recipe::steps) == 0) recipes.push_back(recipe);
    }
  }
  return recipes;
}

// Stops at the first wrong element.
Fit try_recipe(const Call& call, const JudgeOptions& options, const Recipe& recipe) {
  Fit fit{recipe, attempt(call, options, recipe, 0)};
  const auto truncated = [&] { return attempt(call, options, recipe.with(step::truncate), endless); };
  if (fit.comparator->wrong() == 0) fit.whole_tensor = tensor_findings(call, recipe, *fit.comparator, truncated);
  return fit;
}

// Outputs that match the truncated values are no other recipe's, however loosely it bounds them.
bool is_truncated(const Fit& fit) { return !fit.whole_tensor.empty() && fit.whole_tensor.front().kind == "truncation"; }

Fit search(const Call& call, const JudgeOptions& options, std::vector<Recipe> recipes) {
  std::vector<Index> reached;
  std::optional<Fit> nearly;
  bool is_noisy = false;
  for (std::size_t i = 0; i < recipes.size(); ++i) {
    Fit fit = try_recipe(call, options, recipes[i]);
    if (fit.holds() || is_truncated(fit)) return fit;
    reached.push_back(fit.comparator->covered());
    // The tie rule makes no difference to noise.
    is_noisy = is_noisy || fit.comparator->has_noise();
    if (is_noisy && !recipes[i].has(step::ties_away)) {
      std::erase_if(recipes, [](const Recipe& other) { return other.has(step::ties_away); });
    }
    if (!nearly && !fit.whole_tensor.empty()) nearly = std::move(fit);
  }
  if (nearly) return std::move(*nearly);
  // Counts of noisy rows say little about which recipe is nearer.
  if (is_noisy) return {recipes.front(), attempt(call, options, recipes.front(), endless, true)};
  // The recipe that got furthest is likely the best, and its count lets the others give up early.
  const auto likely = static_cast<std::size_t>(std::ranges::max_element(reached) - reached.begin());
  auto located = attempt(call, options, recipes[likely], endless, true);
  std::pair best{located->wrong(), likely};
  for (std::size_t i = 0; i < recipes.size(); ++i) {
    const Index most_wrong = best.first - (i > best.second ? 1 : 0);
    if (i != likely && most_wrong > 0)
      best = std::min(best, {attempt(call, options, recipes[i], most_wrong)->wrong(), i});
  }
  return {recipes[best.second],
          best.second == likely ? std::move(located) : attempt(call, options, recipes[best.second], endless, true)};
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

// Pinning a recipe must not accept more than leaving the choice open does. Yet a stricter recipe can have the wider
// bound, as a proven one has over a long scan. So what fits a pinned recipe must pass the looser judgement too.
Fit best_fit(const Call& call, const JudgeOptions& options) {
  const std::vector<Recipe> known = known_recipes(call, options.profile);
  if (options.recipe.empty()) return search(call, options, known);
  Fit fit = search(call, options, {parse_recipe(call.op(), options.recipe).with(options.profile)});
  if (!fit.holds()) return fit;
  const Recipe looser = loosened(call.op(), fit.recipe);
  if (looser.steps != fit.recipe.steps) {
    Fit other = search(call, options, {looser});
    const bool says_more = !why_inconclusive(call, *fit.comparator).empty();
    return !other.holds() || says_more ? std::move(other) : std::move(fit);
  }
  const auto place = std::ranges::find_if(
      known, [&](const Recipe& recipe) { return std::ranges::is_permutation(recipe.steps, looser.steps); });
  if (place == known.end() || !may_be_cut_short(call, *fit.comparator)) return fit;
  for (const Recipe& earlier : std::span(known.begin(), place)) {
    if (Fit other = try_recipe(call, options, earlier); is_truncated(other)) return other;
  }
  return fit;
}

void explain_by_recipe(const Call& call, const Recipe& failed, const JudgeOptions& options, Verdict& verdict) {
  const Op& op = call.op();

  if (!options.recipe.empty()) {
    const Recipe asked = parse_recipe(op, options.recipe).with(options.profile);
    if (asked.steps != failed.steps) {
      verdict.notes.push_back(fmt::format("the bounds of {} are too wide to show this, so it was judged as {} too",
                                          asked.text(), failed.text()));
    }
    for (const Recipe& recipe : known_recipes(call, options.profile)) {
      const Fit fit = try_recipe(call, options, recipe);
      if (is_truncated(fit)) break;
      if (fit.holds())
        return verdict.notes.push_back(
            fmt::format("it fits the recipe {}, but {} was asked for", recipe.text(), asked.text()));
    }
  }
  for (const StepSpec& step : steps_that_matter(call)) {
    const bool was_tried =
        options.recipe.empty() && std::ranges::any_of(known_recipes(call, options.profile),
                                                      [&](const Recipe& known) { return known.has(step.name); });
    if (was_tried) continue;
    // The best fit under the wrong rounding need not be the kernel's recipe, so truncation is tried on each.
    std::vector<Recipe> bases{failed};
    if (step.name == step::truncate && options.recipe.empty()) {
      bases = known_recipes(call, options.profile);
      bases.resize(bases.size() / 2);
    }
    for (const Recipe& base : bases) {
      if (base.has(step.name)) continue;
      const Recipe recipe = base.with(step.name);
      const Fit fit = try_recipe(call, options, recipe);
      if (!fit.holds()) continue;
      const Comparator& comparator = *fit.comparator;
      // A step that only widens the bounds admits many faults, so it is no more than a hint.
      const bool matches = !comparator.has_noise() && std::ranges::all_of(outputs_of(call), [&](Operand operand) {
        const Screen& screen = comparator[operand].screen;
        return call.output(operand)->format == Format::f32 ||
               10 * screen.misrounded <= static_cast<double>(comparator[operand].covered);
      });
      const char* const lead = matches ? "it matches if" : "one possible cause of errors this small is that";
      return verdict.notes.push_back(
          fmt::format("{} {}. That is a fault unless the recipe {} is asked for", lead, step.doc, recipe.text()));
    }
  }
}

}  // namespace radiance
