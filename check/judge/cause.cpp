#include "cause.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "evenness.hpp"
#include "inconclusive.hpp"
#include "lost_terms.hpp"
#include "radiance/check/execute.hpp"
#include "radiance/core/error.hpp"
#include "recipe_search.hpp"
#include "residuals.hpp"

namespace radiance {
namespace {

// Bounds on 16-bit arithmetic take every loss at its largest, and over a long chain they can admit nearly anything.
// Real errors do not grow so: eight truncations in a row, all one way, are more than any formula here has.
constexpr double most_steps = 8;
// In fewer elements one cancellation can be the whole error, so it may be four times as large.
constexpr Index least_averaged = 64;
// A rounded factor is a gain in one row, and could match a parameter by chance. It is not the same in so many.
constexpr Index least_rows = 8;

// Whether the errors have the size and the spread that 16-bit arithmetic leaves.
bool look_like_rounding(const Verdict& verdict) {
  Index moved = 0;
  Index checked = 0;
  double ulps = 0;
  for (const Finding& finding : verdict.findings) {
    const OutputSummary& output = *std::ranges::find(verdict.outputs, finding.operand, &OutputSummary::operand);
    // Tiny outputs have few bits, and a code or an index has no relative error to speak of.
    const bool is_near = finding.kind == "value" && (output.ulps <= most_steps || !is_float(finding.worst->format));
    const double most = most_steps * Leeway::of_16_bits * (output.checked >= least_averaged ? 1 : 4);
    if (!is_near && !(output.relative_l2 <= most)) return false;
    // Only near ties change places, and those are few.
    if (finding.kind == "value" && !is_float(finding.worst->format) && info(finding.worst->format).bytes > 1 &&
        finding.count > 1 + output.checked / 8)
      return false;
    if (finding.kind != "value" || !is_float(finding.worst->format)) continue;
    moved += finding.worst->format == Format::f32 ? finding.count : std::max(finding.count, output.misrounded);
    checked += output.checked;
    ulps = std::max(ulps, output.ulps);
  }
  // Rounding that leaves 99 in 100 elements as they were can only tip others over, and in many elements it tips
  // several.
  return 100 * moved >= checked || (ulps <= 1 && moved >= std::min<Index>(checked / 4096, 4) + 1);
}

// "1e-5", as people write it.
std::string spelt(std::string number) {
  if (const std::size_t at = number.find("e-0"); at != std::string::npos) number.erase(at + 2, 1);
  return number;
}

// Zero for a word, such as an "auto" that the reference resolves itself.
double number_of(const ParamSpec& param, const std::string& value) {
  return param.type == ParamType::real && std::isdigit(static_cast<unsigned char>(value.back())) != 0
             ? parse_real(value, param.name)
             : 0;
}

// The declared values. A small number, such as an eps, may also be off by a power of ten, or be left out.
std::vector<std::string> values_to_try(const ParamSpec& param, const std::string& given) {
  std::vector<std::string> values = param.values;
  if (const double number = number_of(param, given); number > 0 && number < 1e-3) {
    for (const double factor : {10.0, 0.1, 0.0}) values.push_back(fmt::format("{:.6g}", number * factor));
  }
  std::vector<std::string> distinct;
  for (const std::string& value : values) {
    if (value != given && !contains(distinct, value)) distinct.push_back(value);
  }
  return distinct;
}

std::string describe(LostTerms lost) {
  if (lost.tile == LostTerms::only_in_count) return "each mean divides by one less than the number of its terms";
  if (lost.tile == LostTerms::first) return "each sum leaves out its first term";
  return lost.tile == 1 ? "each sum leaves out its last term"
                        : fmt::format("each sum leaves out its last tile of up to {} terms", lost.tile);
}

class Inquiry {
 public:
  Inquiry(Trials& trials, const Fit& failed, Verdict& verdict)
      : trials_(trials),
        call_(trials.call()),
        options_(trials.options()),
        failed_(failed),
        coarse_(failed.recipe.with(step::coarse)),
        allowed_(allowed_recipes(call_, options_)),
        verdict_(verdict),
        is_small_(is_only_numeric(verdict) && look_like_rounding(verdict)) {}

  // The exact explanations come first, since a wrong formula can be near enough to fit the coarse bounds too.
  void run() {
    if (!is_small_ && !options_.explain) return;
    if (!is_small_) trials_.hurry();
    if (matches_a_recipe()) return call_it_coarse();
    // Of a large error, this says only that the coarse bounds are too wide to rule anything out.
    fits_coarsely_ = trials_.fitting(coarse_).has_value();
    if (fits_coarsely_) verdict_.marks.emplace_back(mark::fits_coarse_bounds);
    const bool may_be_coarse = fits_coarsely_ && is_small_ && !has_uneven_errors(trials_, failed_, coarse_);
    if (!may_be_coarse && !options_.explain) return;
    // A lost term fits several elements exactly, which no rounding does, even in one row.
    if (may_be_coarse && !spans_rows() && failed_.comparator->wrong() >= least_rows / 2 && !trials_.has_noise() &&
        loses_end_terms())
      return;
    const bool has_other_parameter = fits_other_parameter();
    // No rounded factor matches one of a few values to the last bits of f32.
    if (has_other_parameter && call_.capture().outputs.at(verdict_.findings[0].operand).format == Format::f32) return;
    const bool has_other_formula =
        has_other_parameter || (spans_rows() && (is_small_ || is_widespread()) && has_other_factor_or_terms());
    if (has_other_formula && (spans_rows() || is_other_function_ || !may_be_coarse)) return;
    if (!hint_.empty()) note(hint_);
    if (!may_be_coarse) return;
    if (hint_.empty())
      note(
          "it fits the formula if its steps are rounded or truncated to 16 bits. A slip in the formula that is as "
          "small, such as an approximate GELU or a misplaced eps, would fit too");
    call_it_coarse();
  }

 private:
  void note(std::string text) { verdict_.notes.push_back(std::move(text)); }

  void call_it_coarse() {
    if (!is_small_) return;
    verdict_.status = Status::coarse;
    verdict_.accept = call_.op().name + ":" + accept_;
  }

  bool spans_rows() const {
    return std::ranges::any_of(verdict_.findings, [&](const Finding& finding) {
      const Shape& shape = call_.capture().outputs.at(finding.operand).shape;
      const Index computed = (*failed_.comparator)[call_.op().find_operand(finding.operand).value()].computed;
      return computed >= least_rows * (shape.size() > 1 ? shape.back() : 1);
    });
  }

  // As a gain is that no rounding comes near.
  bool is_widespread() const {
    return trials_.has_noise() || std::ranges::any_of(verdict_.findings, [&](const Finding& finding) {
             const Screen& screen = (*failed_.comparator)[call_.op().find_operand(finding.operand).value()].screen;
             return finding.kind != "value" || 16 * screen.outside >= screen.telling;
           });
  }

  // A step that only widens the bounds admits many faults, and is no more than a hint. One that the kernel takes moves
  // the reference to its outputs.
  bool matches(const Fit& fit) const {
    return std::ranges::all_of(verdict_.findings, [&](const Finding& finding) {
      const Operand operand = call_.op().find_operand(finding.operand).value();
      const Screen& before = (*failed_.comparator)[operand].screen;
      const Screen& after = (*fit.comparator)[operand].screen;
      if (after.unbounded > before.unbounded) return false;
      return call_.output(operand)->format == Format::f32 || trials_.has_noise()
                 ? 16 * after.error_squares < before.error_squares
                 : 4 * after.misrounded < before.misrounded;
    });
  }

  bool matches_a_recipe() {
    if (!options_.recipe.empty()) {
      const std::string asked = allowed_.front().text();
      if (std::ranges::count(allowed_, failed_.recipe.steps, &Recipe::steps) == 0)
        note(fmt::format("the bounds of {} are too wide to show this, so it was judged as {} too", asked,
                         failed_.recipe.text()));
      if (const std::optional<Fit> fit = first_fit(trials_, known_recipes(call_, options_.profile), true);
          fit && fit->holds()) {
        note(fmt::format("it fits the recipe {}, but {} was asked for", fit->recipe.text(), asked));
        accept_ = fit->recipe.text();
        return true;
      }
    }
    return std::ranges::any_of(steps_that_matter(call_), [&](const StepSpec& step) { return matches_step(step); });
  }

  bool matches_step(const StepSpec& step) {
    const bool is_open = options_.recipe.empty() && (step.name == step::ties_away || step.name == step::tanh_sigmoid);
    if (is_open || std::ranges::any_of(allowed_, [&](const Recipe& recipe) { return recipe.has(step.name); }))
      return false;
    if (trials_.has_noise() && step.name == step::rdna3) return false;
    // The best fit under the wrong rounding need not be the kernel's recipe, so truncation is tried on each.
    for (const Recipe& base :
         step.name == step::truncate && !trials_.has_noise() ? allowed_ : std::vector{failed_.recipe}) {
      const std::optional<Fit> fit = trials_.fitting(base.with(step.name));
      if (!fit) continue;
      if (matches(*fit)) {
        note(fmt::format("it matches if {}: the recipe step {}", step.doc, step.name));
        accept_ = step.name;
        return true;
      }
      if (!hint_.empty()) break;
      hint_ =
          fmt::format("one possible cause of errors this small is that {}: the recipe step {}", step.doc, step.name);
      accept_ = step.name;
    }
    return false;
  }

  // Nothing if the operands rule that value out, or if it is the one given.
  std::optional<Call> with(const ParamSpec& param, const std::string& value) const {
    Capture capture = call_.capture();
    capture.params[param.name] = value;
    try {
      Call other = call_.with(std::move(capture));
      return other.capture().params == call_.capture().params ? std::nullopt : std::optional(std::move(other));
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  // Under another formula the nearest recipe need not be the kernel's. Noise is much the same under all.
  std::vector<Recipe> bases() const {
    std::vector<Recipe> recipes{failed_.recipe};
    for (const Recipe& recipe : allowed_) {
      if (!trials_.has_noise() && recipe.steps != failed_.recipe.steps) recipes.push_back(recipe);
    }
    return recipes;
  }

  bool fits_other_parameter() {
    return std::ranges::any_of(call_.op().params, [&](const ParamSpec& param) {
      // These two say which rows are computed, and not how.
      if (param.name == "null_slot" || param.name == "pad_rows") return false;
      return std::ranges::any_of(values_to_try(param, call_.capture().params.at(param.name)),
                                 [&](const std::string& value) { return passes_with(param, value); });
    });
  }

  bool passes_with(const ParamSpec& param, const std::string& value) {
    const std::optional<Call> other = with(param, value);
    if (!other) return false;
    Trials trials(*other, trials_);
    // The coarse bounds hold those of every recipe, so one try rules out most values.
    if (!trials.may_fit(coarse_)) return false;
    const auto shows = [&](const Recipe& recipe) {
      const std::optional<Fit> fit = trials.fitting(recipe);
      return fit && why_inconclusive(*other, *fit->comparator).empty();
    };
    const std::string setting = param.name + "=" + spelt(value);
    if (std::ranges::any_of(bases(), shows)) {
      note("it passes with " + setting);
      is_other_function_ = param.type == ParamType::word && failed_.comparator->wrong() >= least_rows;
      return true;
    }
    if (!fits_coarsely_ && hint_.empty() && trials.may_tell(coarse_) && shows(coarse_))
      hint_ = fmt::format("with {} it fits the right formula, if its steps are also rounded to 16 bits", setting);
    return false;
  }

  bool has_other_factor_or_terms() {
    const std::vector<std::optional<Focus>> samples = trials_.samples();
    const std::optional<Focus>& middle = samples[samples.size() / 2];
    const Residuals residuals(call_, allowed_.front(), middle);
    const auto fits_estimate = [&](const ParamSpec& param) { return passes_with_estimate(param, residuals, middle); };
    return has_gain(residuals) || (is_small_ && !trials_.has_noise() &&
                                   (std::ranges::any_of(call_.op().params, fits_estimate) || loses_terms(residuals)));
  }

  bool has_gain(const Residuals& residuals) {
    const Variation variation{.gains = residuals.gains()};
    const auto fits = [&](const Recipe& recipe) {
      return trials_.may_fit(recipe, variation) && trials_.samples_fit(recipe, variation);
    };
    if (variation.gains.empty() || std::ranges::none_of(bases(), fits)) return false;
    for (const auto& [operand, gain] : variation.gains) {
      const int digits = std::clamp(static_cast<int>(1 - std::log10(gain.doubt)), 3, 7);
      note(fmt::format("{} is the right value times a constant gain of {:.{}g}", call_.op().operands[operand].name,
                       gain.factor, digits));
    }
    return true;
  }

  // One secant step, which is enough where errors are small.
  bool passes_with_estimate(const ParamSpec& param, const Residuals& residuals, const std::optional<Focus>& part) {
    const double given = number_of(param, call_.capture().params.at(param.name));
    if (given == 0) return false;
    const std::optional<Call> moved = with(param, fmt::format("{}", given + given / 64));
    if (!moved) return false;
    const Slope slope = residuals.toward(Residuals(*moved, allowed_.front(), part));
    return slope.is_clear() && passes_with(param, fmt::format("{:.5g}", given + slope.value * given / 64));
  }

  // A term of a long sum weighs less than a 16-bit rounding, so no bound can tell the two apart.
  bool loses_end_terms() {
    if (call_.op()[call_.op().find_operand(verdict_.findings[0].operand).value()].indexes) return false;
    for (const Index tile :
         Shape{1, LostTerms::first, LostTerms::only_in_count, 4, 8, 16, 32, 64, 128, 1024, 4096, 8192, 16384}) {
      const auto fits = [&](const Recipe& recipe) {
        return trials_.fitting(recipe, {.lost = LostTerms{tile}}).has_value();
      };
      if (!fits(allowed_.front()) && (failed_.recipe.steps == allowed_.front().steps || !fits(failed_.recipe)))
        continue;
      note("it passes if " + describe({tile}));
      return true;
    }
    return false;
  }

  bool loses_terms(const Residuals& residuals) {
    if (loses_end_terms()) return true;
    const Operand output = call_.op().find_operand(verdict_.findings[0].operand).value();
    if (const std::optional<Span> lost = terms_lost_by_a_norm(trials_, failed_.recipe, output)) {
      note(
          fmt::format("each row is off by a factor that follows its values in columns {} to {}, as where a sum loses "
                      "or repeats them",
                      lost->begin, lost->end() - 1));
      return true;
    }
    const std::optional<Focus> worst = failed_.comparator->worst_place();
    const bool is_sampled = worst && trials_.samples().size() > 1;
    if (!residuals.rows_err_alike() && !(is_sampled && Residuals(call_, failed_.recipe, worst).rows_err_alike()))
      return false;
    note("the errors of different rows lie along one line, as where a sum loses a term or takes a wrong one");
    return true;
  }

  Trials& trials_;
  const Call& call_;
  const JudgeOptions& options_;
  const Fit& failed_;
  Recipe coarse_;
  std::vector<Recipe> allowed_;
  Verdict& verdict_;
  bool is_small_;
  bool fits_coarsely_ = false;
  bool is_other_function_ = false;  // No rounded factor passes for that, even in one row.
  std::string hint_;
  std::string accept_{step::coarse};
};

}  // namespace

bool is_only_numeric(const Verdict& verdict) {
  return std::ranges::all_of(verdict.findings, [](const Finding& finding) {
    return contains({"value", "noise", "rounding", "truncation", "gain"}, finding.kind) &&
           (!finding.worst || (std::isfinite(finding.worst->value()) && std::isfinite(finding.worst->expected)));
  });
}

void find_cause(Trials& trials, const Fit& failed, Verdict& verdict) { Inquiry(trials, failed, verdict).run(); }

}  // namespace radiance
