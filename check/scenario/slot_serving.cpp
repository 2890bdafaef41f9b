// Serves kernels whose state is one slot for each request.
#include <fmt/format.h>

#include <algorithm>

#include "pool.hpp"

namespace radiance::scenario {
namespace {

class SlotServing final : public Serving {
 public:
  SlotServing(const Schedule& schedule, const KernelGroup& kernel_group, const std::vector<Turn>& turns)
      : members_(schedule.members), group_(kernel_group) {
    Index window = 1;
    Index seats = 0;
    for (const auto& [step, batch, request, number] : turns) {
      seats = std::max(seats, std::ranges::max(batch, {}, &Placed::seat).seat + 1);
      if (step.action != Action::prefill)
        window = std::max(window, std::ranges::max(step.entries, {}, &Entry::tokens).tokens);
    }
    // A decode kernel sets the shape of its pools, since it needs room to roll back.
    for (const bool decoding : {true, false}) {
      for (std::size_t i = 0; i < members_.size(); ++i) {
        const Case& settings = members_[i].settings;
        if (decodes(*settings.op) != decoding) continue;
        const Index tokens = decoding ? window : 1;
        const Case widest = case_for(settings, group_[i]->serves, {{.length = tokens}}, tokens > 1).value_or(settings);
        for (const StateUse& use : state_uses(*settings.op)) pools_.try_emplace(use.pool, widest, use, seats);
      }
    }
    for (const Member& member : members_) models_.push_back(make_fixture(member.settings).call.capture().inputs);
  }

  std::vector<std::size_t> begin(const Turn& turn) override {
    served_.clear();
    std::vector<std::size_t> called;
    for (std::size_t i = 0; turn.step.action != Action::free && i < members_.size(); ++i) {
      if (decodes(*members_[i].settings.op) != (turn.step.action == Action::prefill)) called.push_back(i);
    }
    return called;
  }

  // New tokens, the model's weights, and the pools as they stand.
  std::optional<Fixture> call_of(const Turn& turn, std::size_t member) override {
    const Case& base = members_[member].settings;
    const Op& op = *base.op;
    const std::vector<Placed> batch = batch_for(turn, op);
    std::vector<SequencePlan> sequences;
    std::ranges::transform(batch, std::back_inserter(sequences), &Placed::plan);
    const std::optional<Case> settings =
        case_for(reseeded(base, turn.request, turn.number).with("extra_rows", std::to_string(turn.step.extra_rows)),
                 group_[member]->serves, sequences, turn.step.action == Action::verify);
    if (!settings) return std::nullopt;
    Fixture fixture = make_fixture(*settings);
    Capture capture = fixture.call.capture();
    keep_weights(op, models_[member], capture);
    for (const StateUse& use : state_uses(op)) pools_.at(use.pool).supply(fixture, use, batch, capture);
    fixture.call = Call(op, std::move(capture));
    return fixture;
  }

  void collect(const Turn& turn, const Call& call) override {
    for (const StateUse& use : state_uses(call.op())) {
      pools_.at(use.pool).collect(call, use, batch_for(turn, call.op()));
      served_.push_back(use.pool);
    }
  }

  void end(const Turn& turn) override {
    for (auto& [name, pool] : pools_) {
      if (turn.step.action != Action::free && !contains(served_, name)) pool.draw_states(turn.batch);
    }
  }

  std::vector<std::string> describe(const Turn& turn, std::size_t member) const override {
    const Op& op = *members_[member].settings.op;
    std::vector<std::string> notes;
    for (const StateUse& use : state_uses(op)) {
      std::vector<std::string> places;
      for (std::size_t n = 0; use.in_place() && n < turn.batch.size(); ++n) {
        if (!turn.batch[n].plan.padded)
          places.push_back(turn.step.entries[n].request + " in " + pools_.at(use.pool).describe(turn.batch[n].seat));
      }
      if (!places.empty()) notes.push_back(fmt::format("{} holds {}", op[use.read].name, join(places, "; ")));
    }
    return notes;
  }

 private:
  // An op without slots has no way to mark a pad, so the server leaves those out.
  static std::vector<Placed> batch_for(const Turn& turn, const Op& op) {
    std::vector<Placed> batch = turn.batch;
    if (!op.find_operand("slot")) std::erase_if(batch, [](const Placed& sequence) { return sequence.plan.padded; });
    return batch;
  }

  const std::vector<Member>& members_;
  const KernelGroup& group_;
  std::vector<Tensors> models_;
  std::map<std::string, Pool> pools_;
  std::vector<std::string> served_;  ///< The pools that a kernel has written in this step.
};

}  // namespace

std::unique_ptr<Serving> serve_slots(const Schedule& schedule, const KernelGroup& kernel_group,
                                     const std::vector<Turn>& turns) {
  return std::make_unique<SlotServing>(schedule, kernel_group, turns);
}

}  // namespace radiance::scenario
