// Plays the server: builds each step's calls from the pools, runs them, and judges them.
#include "play.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <deque>

#include "graphs.hpp"
#include "pool.hpp"

namespace radiance::scenario {
namespace {

// The verdicts of one kernel's right steps, as one.
void absorb(std::optional<Verdict>& total, const Verdict& step) {
  if (total && total->status == Status::pass) {
    if (step.status != Status::pass) return;
    total->basis = std::max(total->basis, step.basis);
    total->margin = std::min(total->margin, step.margin);
  } else {
    total = {.status = step.status, .basis = step.basis, .recipe = step.recipe, .margin = step.margin};
  }
  for (const std::string& note : step.notes) {
    if (!contains(total->notes, note)) total->notes.push_back(note);
  }
}

class Server {
 public:
  Server(const Schedule& schedule, const KernelGroup& kernel_group, Device& device, const JudgeOptions& options)
      : schedule_(schedule), group_(kernel_group), options_(options), totals_(kernel_group.size()) {
    for (const Kernel* kernel : kernel_group) launchers_.emplace_back(*kernel, device);
    Ledger ledger;
    Index window = 1;
    std::map<std::string, Index> turns;
    for (const Step& step : schedule.steps) {
      batches_.push_back(ledger.advance(step));
      const std::string& request = std::ranges::max_element(step.entries, {}, &Entry::request)->request;
      turns_.emplace_back(request, turns[request]++);
      if (step.action != Action::prefill)
        window = std::max(window, std::ranges::max(step.entries, {}, &Entry::tokens).tokens);
    }
    // A decode kernel sets the shape of its pools, since it needs room to roll back.
    for (const bool decoding : {true, false}) {
      for (std::size_t i = 0; i < kernel_group.size(); ++i) {
        const Case& settings = schedule.members[i].settings;
        if (decodes(*settings.op) != decoding) continue;
        const Index tokens = decoding ? window : 1;
        const Case widest =
            case_for(settings, kernel_group[i]->serves, {{.length = tokens}}, tokens > 1).value_or(settings);
        for (const StateUse& use : state_uses(*settings.op)) pools_.try_emplace(use.pool, widest, use, ledger.seats());
      }
    }
    for (const Member& member : schedule.members)
      models_.push_back(make_fixture(member.settings).call.capture().inputs);
  }

  Verdict play(Progress& progress) {
    // A later step may be wrong, so the first coarse one waits.
    std::optional<std::pair<Verdict, Progress>> coarse;
    for (std::size_t number = 0; number < schedule_.steps.size(); ++number) {
      const Action action = schedule_.steps[number].action;
      if (action == Action::free) continue;
      served_.clear();
      for (std::size_t member = 0; member < group_.size(); ++member) {
        if (decodes(*schedule_.members[member].settings.op) == (action == Action::prefill)) continue;
        progress = {number, member};
        Verdict verdict = call(number, member);
        if (verdict.is_broken()) return with_slots(number, member, std::move(verdict));
        if (!verdict.is_wrong()) {
          absorb(totals_[member], verdict);
        } else if (!coarse) {
          coarse = {std::move(verdict), progress};
        }
      }
      for (auto& [name, pool] : pools_) {
        if (!contains(served_, name)) pool.draw_states(batches_[number]);
      }
    }
    if (!coarse) return overall();
    progress = coarse->second;
    return coarse->first;
  }

 private:
  // An op without slots has no way to mark a pad, so the server leaves those out.
  std::vector<Placed> batch_for(std::size_t number, const Op& op) const {
    std::vector<Placed> batch = batches_[number];
    if (!op.find_operand("slot")) std::erase_if(batch, [](const Placed& sequence) { return sequence.plan.padded; });
    return batch;
  }

  // New tokens, the model's unchanging weights, and the pools as they stand.
  Fixture fixture_for(const Case& settings, std::size_t member, const std::vector<Placed>& batch) const {
    const Op& op = *settings.op;
    Fixture fixture = make_fixture(settings);
    Capture capture = fixture.call.capture();
    for (auto& [name, tensor] : capture.inputs) {
      const OperandSpec& spec = op[op.find_operand(name).value()];
      const std::vector<Axis>& axes = spec.forms[0].axes;
      const bool is_weight = spec.owner == nullptr && (axes.empty() || op[axes[0]].owner == nullptr);
      if (is_weight) tensor = models_[member].at(name);
    }
    for (const StateUse& use : state_uses(op)) pools_.at(use.pool).supply(fixture, use, batch, capture);
    fixture.call = Call(op, std::move(capture));
    return fixture;
  }

  Verdict call(std::size_t number, std::size_t member) {
    const Step& step = schedule_.steps[number];
    const Kernel& kernel = *group_[member];
    const Case& base = schedule_.members[member].settings;
    const std::vector<Placed> batch = batch_for(number, *base.op);
    std::vector<SequencePlan> sequences;
    std::ranges::transform(batch, std::back_inserter(sequences), &Placed::plan);
    const std::optional<Case> settings = case_for(
        reseeded(base, turns_[number].first, turns_[number].second).with("extra_rows", std::to_string(step.extra_rows)),
        kernel.serves, sequences, step.action == Action::verify);
    if (!settings) return {.status = Status::declined, .notes = {"it serves no mode that such a step needs"}};
    const auto [verdict, outcome] = launchers_[member].run(fixture_for(*settings, member, batch), options_);
    if (!outcome) return verdict;
    for (const StateUse& use : state_uses(*base.op)) {
      pools_.at(use.pool).collect(*outcome, use, batch);
      served_.push_back(use.pool);
    }
    return verdict;
  }

  Verdict with_slots(std::size_t number, std::size_t member, Verdict verdict) const {
    const Step& step = schedule_.steps[number];
    const Op& op = *schedule_.members[member].settings.op;
    for (const StateUse& use : state_uses(op)) {
      std::vector<std::string> places;
      for (std::size_t n = 0; use.in_place() && n < step.entries.size(); ++n) {
        const Placed& sequence = batches_[number][n];
        if (!sequence.plan.padded)
          places.push_back(
              fmt::format("{} in {}", step.entries[n].request, pools_.at(use.pool).describe(sequence.seat)));
      }
      if (!places.empty()) verdict.notes.push_back(fmt::format("{} holds {}", op[use.read].name, join(places, "; ")));
    }
    return verdict;
  }

  // A schedule passes only if each kernel that was called passed a step.
  Verdict overall() const {
    std::optional<Verdict> total;
    for (std::size_t member = 0; member < group_.size(); ++member) {
      std::optional<Verdict> own = totals_[member];
      if (!own) continue;
      for (std::string& note : own->notes) note.insert(0, group_[member]->name + ": ");
      if (own->status != Status::pass) return *own;
      absorb(total, *own);
    }
    return total.value_or(Verdict{.status = Status::inconclusive, .notes = {"no step calls any of the kernels"}});
  }

  const Schedule& schedule_;
  const KernelGroup& group_;
  const JudgeOptions& options_;
  std::vector<std::optional<Verdict>> totals_;
  std::vector<std::vector<Placed>> batches_;
  /// What each step's values are drawn from: a request's name and its turn. So dropping others' steps keeps them.
  std::vector<std::pair<std::string, Index>> turns_;
  std::deque<Graphs> launchers_;
  std::vector<Tensors> models_;
  std::map<std::string, Pool> pools_;
  std::vector<std::string> served_;  ///< The pools that a kernel has written in this step.
};

}  // namespace

Verdict play(const Schedule& schedule, const KernelGroup& kernel_group, Device& device, const JudgeOptions& options,
             Progress& progress) {
  return Server(schedule, kernel_group, device, options).play(progress);
}

}  // namespace radiance::scenario
