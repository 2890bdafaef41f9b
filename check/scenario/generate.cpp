// Forms line-ups, and draws schedules for them.
#include <algorithm>
#include <bit>
#include <set>

#include "ledger.hpp"
#include "radiance/check/scenario.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"
#include "states.hpp"

namespace radiance {
namespace {

using namespace scenario;

const Op& op_of(const Kernel* kernel) { return find_op(kernel->op); }

// Whether the prefill kernel can fill states of the line-up that nothing fills yet, at any sizes of the first kernel.
bool can_join(Lineup lineup, const Kernel* partner) {
  const Op& first = op_of(lineup.front());
  const Op& op = op_of(partner);
  const auto serves_pool = [](const Kernel* kernel, const StateUse& use) {
    return std::ranges::count(state_uses(op_of(kernel)), use.pool, &StateUse::pool) > 0;
  };
  for (const StateUse& use : state_uses(op)) {
    if (!serves_pool(lineup.front(), use) ||
        std::any_of(lineup.begin() + 1, lineup.end(), [&](const Kernel* other) { return serves_pool(other, use); }))
      return false;
  }
  for (const AxisSpec& axis : op.axes) {
    if (axis.kind != AxisKind::free) continue;
    const std::optional<Axis> same = first.find_axis(axis.name);
    if (!same || (first[*same].kind != AxisKind::free && partner->serves.contains(axis.name))) return false;
  }
  lineup.push_back(partner);
  try {
    jointly_served(lineup);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

std::vector<Member> draw_members(const Lineup& lineup, Index index, const RunOptions& options) {
  std::vector<Member> members;
  for (const Kernel* kernel : lineup) {
    const Op& op = op_of(kernel);
    GenerateOptions generate = options.generate;
    generate.narrowing =
        intersect(op, restricted_to(op, generate.narrowing), members.empty() ? jointly_served(lineup) : kernel->serves);
    // The budget is that of a small batch with one token each.
    generate.narrowing["lengths"] = {"1,1,1,1"};
    generate.narrowing["extra_rows"] = {"0"};
    for (const auto& [name, value] : members.empty() ? Settings() : shared_settings(members.front().settings, op))
      generate.narrowing[name] = {value};
    members.push_back({kernel->name, generate_case(op, options.seed, index, generate).with("lengths", "1")});
  }
  return members;
}

// Plays a server under a random load.
class Scheduler {
 public:
  Scheduler(const Lineup& lineup, const Member& first, Random random) : random_(random) {
    const Narrowing& serves = lineup.front()->serves;
    decodes_ = decodes(*first.settings.op);
    pads_empty_ = case_for(first.settings, serves, {{.length = 0}}, false).has_value();
    if (decodes_ && case_for(first.settings, serves, {{.length = 2}}, true))
      window_ = random_.pick<Index>({1, 2, 3, 4, 4, 8});
    edges_ = op_of(lineup.back()).batch.value().edges;
    std::erase_if(edges_, [](Index edge) { return edge > 128; });
    edges_.push_back(1);
    most_requests_ = random_.pick<Index>({1, 2, 3, 3, 4, 6});
  }

  std::vector<Step> draw(Index most_steps) {
    const Index count = random_.between(std::min<Index>(most_steps, 6), most_steps);
    std::vector<Step> steps;
    while (std::ssize(steps) < count) {
      // The second step decodes, so that every kernel is called however short the schedule is.
      const double kind = steps.size() == 1 ? 1 : random_.uniform();
      const Step step = ledger_.requests().empty() || kind < 0.28 ? prefill()
                        : kind < 0.45                             ? release()
                        : decodes_                                ? generate_tokens()
                                                                  : prefill();
      if (std::ranges::all_of(step.entries, &std::string::empty, &Entry::request)) continue;
      ledger_.advance(step);
      steps.push_back(step);
    }
    return steps;
  }

 private:
  // a to z, then a1 to z1, and so on.
  std::string new_name() {
    const Index number = started_++;
    return static_cast<char>('a' + number % 26) + (number < 26 ? "" : std::to_string(number / 26));
  }

  Index prompt_tokens() {
    return random_.chance(0.5) ? random_.between(1, 6)
                               : std::max<Index>(random_.pick(edges_) + random_.between(-1, 2), 1);
  }

  // New prompts, beside the next chunk or the next turn of live requests.
  Step prefill() {
    Step step{Action::prefill};
    for (const auto& [name, request] : ledger_.requests()) {
      if (request.accepted == 1 && random_.chance(0.4)) step.entries.push_back({name, prompt_tokens()});
    }
    for (Index room = most_requests_ - std::ssize(ledger_.requests()); room > 0 && random_.chance(0.7); --room)
      step.entries.push_back({new_name(), prompt_tokens()});
    random_.shuffle(step.entries);
    if (random_.chance(0.2)) pad(step, 0);
    return step;
  }

  Step generate_tokens() {
    Step step{window_ > 1 && random_.chance(0.6) ? Action::verify : Action::decode};
    for (const auto& [name, request] : ledger_.requests()) {
      const Index tokens = step.action == Action::decode ? 1
                           : random_.chance(0.6)         ? window_
                                                         : random_.between(1, window_);
      if (random_.chance(0.85)) step.entries.push_back({name, tokens, random_.between(1, tokens)});
    }
    random_.shuffle(step.entries);
    if (random_.chance(0.5))
      pad(step, pads_empty_ && random_.chance(0.4) ? 0 : step.action == Action::verify ? window_ : 1);
    return step;
  }

  Step release() {
    Step step{Action::free};
    for (const auto& [name, request] : ledger_.requests()) {
      if (random_.chance(0.5)) step.entries.push_back({name});
    }
    random_.shuffle(step.entries);
    return step;
  }

  // Up to the next size that a graph was captured at. Pads come last, as a rule.
  void pad(Step& step, Index tokens) {
    step.entries.resize(std::bit_ceil(step.entries.size() + 1), {"", tokens});
    if (random_.chance(0.2)) random_.shuffle(step.entries);
    step.extra_rows = random_.pick<Index>({0, 0, 1, 3, 8});
  }

  Random random_;
  Ledger ledger_;
  bool decodes_ = false;
  bool pads_empty_ = false;
  Index window_ = 1;
  Index most_requests_ = 1;
  Index started_ = 0;
  std::vector<Index> edges_;
};

}  // namespace

std::vector<Lineup> lineups(const std::vector<Kernel>& kernels) {
  std::vector<Lineup> formed;
  Lineup decoders;
  Lineup prefillers;
  for (const Kernel& kernel : kernels) {
    if (!state_uses(op_of(&kernel)).empty()) (decodes(op_of(&kernel)) ? decoders : prefillers).push_back(&kernel);
  }
  std::set<const Kernel*> placed;
  const auto form = [&](Lineup lineup) {
    for (const bool is_placed : {false, true}) {
      for (const Kernel* partner : prefillers) {
        if (placed.contains(partner) == is_placed && can_join(lineup, partner)) lineup.push_back(partner);
      }
    }
    placed.insert(lineup.begin(), lineup.end());
    formed.push_back(lineup);
  };
  for (const Kernel* decoder : decoders) form({decoder});
  for (const Kernel* partner : prefillers) {
    if (placed.contains(partner)) continue;
    const auto decoder =
        std::ranges::find_if(decoders, [&](const Kernel* first) { return can_join({first}, partner); });
    if (decoder != decoders.end()) {
      form({*decoder, partner});
    } else {
      formed.push_back({partner});
    }
  }
  return formed;
}

Schedule generate_schedule(const Lineup& lineup, Index index, const ScenarioOptions& options) {
  Schedule schedule{draw_members(lineup, index, options.run)};
  const Random random = Random(options.run.seed).fork("schedule").fork(lineup.front()->op).fork(index);
  schedule.steps = Scheduler(lineup, schedule.members.front(), random).draw(options.most_steps);
  return schedule;
}

}  // namespace radiance
