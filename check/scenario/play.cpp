// Plays the server: builds each step's calls from the pools, runs them, and judges them.
#include "play.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "pool.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/plan.hpp"

namespace radiance::scenario {
namespace {

void check_agreement(const Member& first, const StateUse& first_use, const Member& second, const StateUse& second_use) {
  if (decodes(*first.settings.op) == decodes(*second.settings.op))
    throw InputError(
        fmt::format("{} and {} would both write one state in the same steps", first.kernel, second.kernel));
  const auto slot_of = [&](const Member& member, const StateUse& use) {
    const Plan plan = plan_case(member.settings);
    const auto state =
        std::ranges::find(plan.operands, use.written.id, [](const OperandPlan& o) { return o.operand.id; });
    const std::string shape = to_string(Shape(state->shape.begin() + 1, state->shape.end()));
    if (!first_use.in_place() || !second_use.in_place()) return shape;
    return fmt::format("{} of {}, with null_slot {}", shape, name(state->format), member.settings.integer("null_slot"));
  };
  if (slot_of(first, first_use) != slot_of(second, second_use)) {
    throw InputError(fmt::format("the kernels disagree on their state {}: it is {} for {}, but {} for {}",
                                 first_use.pool, slot_of(first, first_use), first.kernel, slot_of(second, second_use),
                                 second.kernel));
  }
}

// The verdicts of one kernel's right steps, as one.
void absorb(std::optional<Verdict>& total, const Verdict& step) {
  if (total && total->status == Status::pass) {
    if (step.status != Status::pass) return;
    total->basis = std::max(total->basis, step.basis);
    total->margin = std::min(total->margin, step.margin);
  } else {
    total = {.status = step.status, .basis = step.basis, .recipe = step.recipe, .margin = step.margin};
    if (step.status != Status::pass) total->notes = step.notes;
  }
}

class Server {
 public:
  Server(const Schedule& schedule, const Lineup& lineup, Device& device, const JudgeOptions& options)
      : schedule_(schedule), lineup_(lineup), device_(device), options_(options), totals_(lineup.size()) {
    Ledger ledger;
    Index window = 1;
    for (const Step& step : schedule.steps) {
      batches_.push_back(ledger.advance(step));
      if (step.action != Action::prefill)
        window = std::max(window, std::ranges::max(step.entries, {}, &Entry::tokens).tokens);
    }
    // A decode kernel sets the shape of its pools, since it needs room to roll back.
    for (const bool decoding : {true, false}) {
      for (std::size_t i = 0; i < lineup.size(); ++i) {
        const Case& settings = schedule.members[i].settings;
        if (decodes(*settings.op) != decoding) continue;
        const Index tokens = decoding ? window : 1;
        const Case widest = case_for(settings, lineup[i]->serves, {{.length = tokens}}, tokens > 1).value_or(settings);
        for (const StateUse& use : state_uses(*settings.op)) pools_.try_emplace(use.pool, widest, use, ledger.seats());
      }
    }
    for (const Member& member : schedule.members)
      models_.push_back(make_fixture(member.settings).call.capture().inputs);
  }

  Result play() {
    for (std::size_t number = 0; number < schedule_.steps.size(); ++number) {
      const Action action = schedule_.steps[number].action;
      if (action == Action::free) continue;
      served_.clear();
      for (std::size_t member = 0; member < lineup_.size(); ++member) {
        if (decodes(*schedule_.members[member].settings.op) == (action == Action::prefill)) continue;
        Verdict verdict = call(number, member);
        if (verdict.is_wrong()) return failure(number, member, std::move(verdict));
        absorb(totals_[member], verdict);
      }
      for (auto& [name, pool] : pools_) {
        if (!contains(served_, name)) pool.draw_states(batches_[number]);
      }
    }
    return {.verdict = overall()};
  }

 private:
  // An op without slots has no way to mark a pad, so the server leaves those out.
  std::vector<Placed> batch_for(std::size_t number, const Op& op) const {
    std::vector<Placed> batch = batches_[number];
    if (!op.find_operand(Role::slot)) std::erase_if(batch, [](const Placed& sequence) { return sequence.plan.padded; });
    return batch;
  }

  // New tokens, the model's unchanging weights, and the pools as they stand.
  Fixture fixture_for(const Case& settings, std::size_t member, const std::vector<Placed>& batch) const {
    const Op& op = *settings.op;
    Fixture fixture = make_fixture(settings);
    Capture capture = fixture.call.capture();
    for (auto& [name, tensor] : capture.inputs) {
      const OperandSpec& spec = op[op.find_operand(name).value()];
      const bool is_weight = op.leading_kind(spec) == AxisKind::free || op.leading_kind(spec) == AxisKind::derived;
      if (is_weight && spec.role == Role::data) tensor = models_[member].at(name);
    }
    for (const StateUse& use : state_uses(op)) pools_.at(use.pool).supply(fixture, use, batch, capture);
    fixture.call = Call(op, std::move(capture));
    return fixture;
  }

  Verdict call(std::size_t number, std::size_t member) {
    const Step& step = schedule_.steps[number];
    const Kernel& kernel = *lineup_[member];
    const Case& base = schedule_.members[member].settings;
    const std::vector<Placed> batch = batch_for(number, *base.op);
    std::vector<SequencePlan> sequences;
    std::ranges::transform(batch, std::back_inserter(sequences), &Placed::plan);
    const std::optional<Case> settings =
        case_for(reseeded(base, "step", static_cast<Index>(number)).with("extra_rows", std::to_string(step.extra_rows)),
                 kernel.serves, sequences, step.action == Action::verify);
    if (!settings) return {.status = Status::declined, .notes = {"it serves no mode that such a step needs"}};
    std::optional<Call> outcome;
    Verdict verdict = try_step(fixture_for(*settings, member, batch), kernel, outcome);
    if (!outcome) return verdict;
    for (const StateUse& use : state_uses(*base.op)) {
      pools_.at(use.pool).collect(*outcome, use, batch);
      served_.push_back(use.pool);
    }
    return verdict;
  }

  Verdict try_step(const Fixture& fixture, const Kernel& kernel, std::optional<Call>& outcome) {
    std::optional<Execution> execution;
    Verdict verdict;
    try {
      execution = execute(fixture, kernel, device_);
    } catch (const Decline& decline) {
      return {.status = Status::declined, .notes = {decline.what()}};
    } catch (const DeviceError& error) {
      verdict.add({.kind = "crash", .summary = error.what()});
      return verdict;
    }
    JudgeOptions options = options_;
    if (options.recipe.empty()) options.recipe = kernel.recipe;
    options.profile = device_.profile();
    verdict = judge(execution->call, options);
    for (Finding& finding : execution->damage) verdict.add(std::move(finding));
    outcome = execution->call;
    return verdict;
  }

  Result failure(std::size_t number, std::size_t member, Verdict verdict) const {
    const Step& step = schedule_.steps[number];
    const Op& op = *schedule_.members[member].settings.op;
    std::vector<std::string> notes{fmt::format("{} went wrong in step {} of {}: {}", lineup_[member]->name, number + 1,
                                               schedule_.steps.size(), step.text())};
    for (const StateUse& use : state_uses(op)) {
      std::vector<std::string> places;
      for (std::size_t n = 0; use.in_place() && n < step.entries.size(); ++n) {
        const Placed& sequence = batches_[number][n];
        if (!sequence.plan.padded)
          places.push_back(
              fmt::format("{} in {}", step.entries[n].request, pools_.at(use.pool).describe(sequence.seat)));
      }
      if (!places.empty()) notes.push_back(fmt::format("{} holds {}", op[use.read].name, join(places, "; ")));
    }
    verdict.notes.insert(verdict.notes.begin(), notes.begin(), notes.end());
    return {.op = op.name,
            .kernel = lineup_[member]->name,
            .verdict = std::move(verdict),
            .meta = {{"step", std::to_string(number + 1)}}};
  }

  // A schedule passes only if each kernel that was called passed a step.
  Verdict overall() const {
    std::optional<Verdict> total;
    for (std::size_t member = 0; member < lineup_.size(); ++member) {
      std::optional<Verdict> own = totals_[member];
      if (!own) continue;
      for (std::string& note : own->notes) note.insert(0, lineup_[member]->name + ": ");
      if (own->status != Status::pass) return *own;
      absorb(total, *own);
    }
    return total.value_or(Verdict{.status = Status::inconclusive, .notes = {"no step calls any of the kernels"}});
  }

  const Schedule& schedule_;
  const Lineup& lineup_;
  Device& device_;
  const JudgeOptions& options_;
  std::vector<std::optional<Verdict>> totals_;
  std::vector<std::vector<Placed>> batches_;
  std::vector<Tensors> models_;
  std::map<std::string, Pool> pools_;
  std::vector<std::string> served_;  ///< The pools that a kernel has written in this step.
};

}  // namespace

Lineup checked_lineup(const Schedule& schedule, const std::vector<Kernel>& kernels) {
  Lineup lineup;
  std::multimap<std::string, std::pair<const Member*, StateUse>> users;
  for (const Member& member : schedule.members) {
    const auto kernel = std::ranges::find(kernels, member.kernel, &Kernel::name);
    if (kernel == kernels.end())
      throw InputError(fmt::format("there is no kernel '{}'; if it is a plug-in's, add --plugin", member.kernel));
    if (kernel->op != member.settings.op->name)
      throw InputError(
          fmt::format("{} is a kernel of {}, not of {}", kernel->name, kernel->op, member.settings.op->name));
    lineup.push_back(&*kernel);
    for (const StateUse& use : state_uses(*member.settings.op)) {
      for (auto [other, end] = users.equal_range(use.pool); other != end; ++other)
        check_agreement(*other->second.first, other->second.second, member, use);
      users.insert({use.pool, {&member, use}});
    }
  }
  Ledger ledger;
  for (const Step& step : schedule.steps) ledger.advance(step);
  return lineup;
}

Result play(const Schedule& schedule, const Lineup& lineup, Device& device, const JudgeOptions& options) {
  return Server(schedule, lineup, device, options).play();
}

}  // namespace radiance::scenario
