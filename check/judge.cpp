#include "radiance/check/judge.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "detail.hpp"
#include "findings.hpp"
#include "tally.hpp"

namespace radiance {
namespace {

constexpr Index endless = std::numeric_limits<Index>::max();

std::vector<Operand> outputs_of(const Op& op) {
  std::vector<Operand> outputs;
  for (int id = 0; id < std::ssize(op.operands); ++id) {
    if (op.operands[id].direction != Direction::input) outputs.push_back({id});
  }
  return outputs;
}

// A cheap noise estimate settles clear passes. Anything nearer the limit is judged again with an accurate one.
std::unique_ptr<Tally> attempt(const Call& call, const Recipe& recipe, Index patience, bool locates = false) {
  const auto run = [&](bool thorough) {
    auto tally = std::make_unique<Tally>(call, recipe.rounding(), patience, locates);
    Frame frame(call, recipe, *tally, thorough);
    call.op().reference(frame);
    return tally;
  };
  auto screened = run(false);
  return screened->is_statistical_close_call() ? run(true) : std::move(screened);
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

struct Fit {
  Recipe recipe;
  std::unique_ptr<Tally> tally;
};

// The first recipe that every element fits; failing that, the first of those that fewest miss.
Fit best_fit(const Call& call, std::vector<Recipe> recipes) {
  std::vector<Index> reached;
  for (std::size_t i = 0; i < recipes.size(); ++i) {
    auto tally = attempt(call, recipes[i], 0);
    if (tally->wrong() == 0) return {recipes[i], std::move(tally)};
    reached.push_back(tally->covered());
    // The tie rule makes no difference to noise.
    if (tally->is_statistical_close_call() && !recipes[i].has(step::ties_away)) {
      std::erase_if(recipes, [](const Recipe& other) { return other.has(step::ties_away); });
    }
  }
  // The recipe that got furthest is likely the best, and its count lets the others give up early.
  const auto likely = static_cast<std::size_t>(std::ranges::max_element(reached) - reached.begin());
  auto located = attempt(call, recipes[likely], endless, true);
  std::pair best{located->wrong(), likely};
  for (std::size_t i = 0; i < recipes.size(); ++i) {
    const Index patience = best.first - (i > best.second ? 1 : 0);
    if (i != likely && patience > 0) best = std::min(best, {attempt(call, recipes[i], patience)->wrong(), i});
  }
  return {recipes[best.second],
          best.second == likely ? std::move(located) : attempt(call, recipes[best.second], endless, true)};
}

// What no reference mentions: pad rows follow their policy, and unselected slots keep their bits.
void check_the_rest(const Call& call, Operand operand, Tally& tally, Verdict& verdict) {
  const OperandSpec& spec = call.op()[operand];
  const Tensor& output = *call.output(operand);
  const Tensor* const before = call.input(operand);
  if (spec.direction == Direction::state) {
    const std::set<Index> claimed = tally[operand].claimed_slots;
    for (Index slot = 0; slot < output.shape[0]; ++slot) {
      if (!claimed.contains(slot)) tally.compare_leading("other-slot", operand, {slot, 1}, *before);
    }
    const auto rest = call.capture().pool_rests.find(spec.name);
    if (rest != call.capture().pool_rests.end() && rest->second.checksum_before != rest->second.checksum_after) {
      verdict.add({"other-slot", spec.name,
                   "the checksum of the slots that were not captured changed, so one of them was written"});
    }
  } else if (call.op().leading_kind(spec) == AxisKind::tokens) {
    const std::string policy = call.param_or("pad_rows", "free");
    const std::vector<Span> spans = call.batch().pad_rows(output.shape[0]);
    const bool is_unchecked = policy == "untouched" && before == nullptr;
    if (is_unchecked && !spans.empty()) {
      verdict.notes.push_back(
          fmt::format("pad_rows=untouched is unchecked, since the capture has no inputs/{}", spec.name));
    }
    std::array<std::byte, 8> zero{};
    const Tensor zeros{output.format, output.shape, Shape(output.rank(), 0), zero.data()};
    for (const Span span : spans) {
      if (policy == "free" || is_unchecked) {
        tally.skip_leading(operand, span);
      } else {
        tally.compare_leading("pad-row", operand, span, policy == "zero" ? zeros : *before);
      }
    }
  }
  if (tally[operand].covered != output.size()) {
    throw std::logic_error(fmt::format("the reference of {} covers {} of the {} elements of {}", call.op().name,
                                       tally[operand].covered, output.size(), spec.name));
  }
}

// A wide interval can hide a truncated output, but truncation has a signature that accumulated error cannot forge:
// half the outputs are misrounded, and nearly all are the exact value cut short. An accumulator that drifts toward zero
// gives the same only if its drift is half a ULP everywhere, which cannot hold over three binades.
void check_truncation(const Call& call, const Fit& fit, Verdict& verdict) {
  std::unique_ptr<Tally> truncated;
  for (const Operand operand : outputs_of(call.op())) {
    const Screen& screen = (*fit.tally)[operand].screen;
    const bool is_suspect = call.output(operand)->element_bytes() == 2 && screen.misrounded >= 24 &&
                            screen.misrounded >= screen.inexact / 4 &&
                            screen.largest_misrounded >= 8 * screen.smallest_misrounded;
    if (!is_suspect || fit.recipe.has(step::truncate)) continue;
    if (!truncated) truncated = attempt(call, fit.recipe.with(step::truncate), endless);
    const double misses = (*truncated)[operand].screen.misrounded;
    if (misses > screen.misrounded / 20) continue;
    verdict.add(
        {"rounding", call.op()[operand].name,
         fmt::format("{} outputs are misrounded, but only {} differ from the truncated value: the output is truncated",
                     screen.misrounded, misses),
         Basis::statistical, static_cast<Index>(screen.misrounded)});
  }
}

// Each element is plausible, but are they all together? A right kernel's count of stragglers is at most Poisson with
// the expected mean m, which passes 2 m + 6 sqrt(m) + 10 with probability below 1e-12. Repeated rows err alike, so
// equal values count once.
void check_stragglers(const Call& call, const Tally& tally, Verdict& verdict) {
  for (const Operand operand : outputs_of(call.op())) {
    const Stragglers& stragglers = tally[operand].stragglers;
    const std::size_t count = std::set(stragglers.values.begin(), stragglers.values.end()).size();
    const double limit = 2 * stragglers.expected + 6 * std::sqrt(stragglers.expected) + 10;
    if (static_cast<double>(count) <= limit) continue;
    verdict.add({"rounding", call.op()[operand].name,
                 fmt::format("{} outputs are further off than f32 accumulation typically leaves them, where these "
                             "inputs explain {:.0f} "
                             "at most: some partial result has too few bits",
                             count, limit),
                 Basis::statistical, static_cast<Index>(count)});
  }
}

void explain_by_recipe(const Call& call, const Recipe& failed, const JudgeOptions& options, Verdict& verdict) {
  const Op& op = call.op();
  const auto fits = [&](const Recipe& recipe) { return attempt(call, recipe, 0)->wrong() == 0; };
  if (!options.recipe.empty()) {
    for (const Recipe& recipe : known_recipes(call, options.profile)) {
      if (fits(recipe))
        return verdict.notes.push_back(
            fmt::format("it fits the recipe {}, but {} was asked for", recipe.text(), failed.text()));
    }
  }
  for (const StepSpec& step : steps_that_matter(call)) {
    if (step.name == step::ties_away && options.recipe.empty()) continue;
    // The best fit under the wrong rounding need not be the kernel's recipe, so truncation is tried on each.
    std::vector<Recipe> bases{failed};
    if (step.name == step::truncate && options.recipe.empty()) {
      bases = known_recipes(call, options.profile);
      bases.resize(bases.size() / 2);
    }
    for (const Recipe& base : bases) {
      if (base.has(step.name)) continue;
      const Recipe recipe = base.with(step.name);
      const auto tally = attempt(call, recipe, 0);
      if (tally->wrong() > 0) continue;
      // A step that only widens the bounds admits many faults, so it is no more than a hint.
      const bool matches = std::ranges::all_of(outputs_of(op), [&](Operand operand) {
        const Screen& screen = (*tally)[operand].screen;
        return call.output(operand)->format == Format::f32 ||
               10 * screen.misrounded <= static_cast<double>((*tally)[operand].covered);
      });
      const char* const lead = matches ? "it matches if" : "one possible cause of errors this small is that";
      return verdict.notes.push_back(
          fmt::format("{} {}. That is a fault unless the recipe {} is asked for", lead, step.doc, recipe.text()));
    }
  }
}

bool holds_only_bf16(const Tensor& tensor) {
  bool only_bf16 = tensor.format == Format::f32 && tensor.size() >= 8;
  bool any = false;
  for_each_row(only_bf16 ? tensor.shape : Shape{0}, [&](const Shape& index) {
    for (Index column = 0; only_bf16 && column < tensor.shape.back(); ++column) {
      const std::uint64_t bits = load_bits(tensor.address(index) + column * tensor.strides.back() * 4, 4);
      only_bf16 = (bits & 0xFFFF) == 0;
      any |= bits != 0;
    }
  });
  return only_bf16 && any;
}

void note_widened_tensors(const Call& call, Verdict& verdict) {
  for (const Finding& finding : verdict.findings) {
    if (finding.kind != "value" && finding.kind != "noise") continue;
    if (!holds_only_bf16(call.capture().outputs.at(finding.operand))) continue;
    verdict.notes.push_back(
        fmt::format("{} is f32, but its every value is a bf16. If it was widened for saving, give it the dtype bf16; "
                    "if not, it passed through bf16",
                    finding.operand));
  }
}

}  // namespace

Verdict judge(const Call& call, const JudgeOptions& options) {
  const Op& op = call.op();
  const Fit fit =
      best_fit(call, options.recipe.empty() ? known_recipes(call, options.profile)
                                            : std::vector{parse_recipe(op, options.recipe).with(options.profile)});
  Tally& tally = *fit.tally;
  const bool values_fit = tally.wrong() == 0;
  Verdict verdict{.recipe = fit.recipe.text()};
  tally.start_locating();
  double telling = 0;
  Basis weakest = Basis::exact;
  for (const Operand operand : outputs_of(op)) {
    const Index checked = tally[operand].covered;
    check_the_rest(call, operand, tally, verdict);
    const OutputSummary& summary = verdict.outputs.emplace_back(summarise(op[operand].name, tally[operand], checked));
    for (Finding& finding : findings_of(call, operand, tally[operand])) verdict.add(std::move(finding));
    if (options.max_ulp && summary.ulps > static_cast<double>(*options.max_ulp)) {
      verdict.add({"ulp-limit", summary.operand,
                   fmt::format("an element is {} ULPs from the correctly rounded value; the limit is {}", summary.ulps,
                               *options.max_ulp)});
    }
    if (summary.unbounded > 0) {
      verdict.notes.push_back(
          fmt::format("{} elements of {} have no bound: their inputs are not finite, or f32 may overflow",
                      summary.unbounded, summary.operand));
    }
    verdict.margin = std::min(verdict.margin, summary.margin);
    weakest = std::max(weakest, tally[operand].basis);
    telling += tally[operand].screen.telling;
  }
  if (options.detail) add_detail(call, fit.recipe, verdict);
  if (values_fit) check_truncation(call, fit, verdict);
  if (!verdict.is_wrong()) check_stragglers(call, tally, verdict);
  if (verdict.is_wrong()) {
    if (options.explain && !values_fit) explain_by_recipe(call, fit.recipe, options, verdict);
    note_widened_tensors(call, verdict);
    return verdict;
  }
  verdict.basis = weakest;
  if (telling == 0) {
    verdict.status = Status::inconclusive;
    verdict.notes.emplace_back("zeros in place of the outputs would pass too");
  }
  return verdict;
}

}  // namespace radiance
