// Draws schedules.
#include <algorithm>
#include <bit>

#include "ledger.hpp"
#include "radiance/check/scenario.hpp"
#include "radiance/fixtures/constraint.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/reference/structures.hpp"
#include "states.hpp"

namespace radiance {
namespace {

using namespace scenario;

std::vector<Member> draw_members(const KernelGroup& kernel_group, Index index, const ScenarioOptions& options) {
  std::vector<Member> members;
  for (const Kernel* kernel : kernel_group) {
    const Op& op = find_op(kernel->op);
    GenerateOptions generate = options.run.generate;
    if (options.narrowing_by_op.contains(op.name)) generate.narrowing = options.narrowing_by_op.at(op.name);
    generate.narrowing = intersect(op, restricted_to(op, generate.narrowing),
                                   members.empty() ? jointly_served(kernel_group) : kernel->serves);
    // A partner's sizes are the first kernel's, which meet the constraints of both.
    if (!members.empty()) generate.narrowing.erase(constraints_name);
    // The budget is that of a small batch.
    const Narrowing batch{
        {"lengths", {is_paged(op) ? "8c24,1c24" : "1,1,1,1"}}, {"extra_rows", {"0"}}, {"tokens", {"8"}}};
    for (const auto& [name, values] : restricted_to(op, batch)) generate.narrowing[name] = values;
    generate.narrowing["law"] = {"none"};
    std::vector<std::string> launches{"eager"};
    if (decodes(op) || is_paged(op)) launches.emplace_back("graph");
    std::erase(generate.narrowing.emplace("launch", launches).first->second, "alternate");
    generate.reaches_far = false;
    generate.repeats = {1};
    for (const auto& [name, value] : members.empty() ? Settings() : shared_settings(members.front().settings, op))
      generate.narrowing[name] = {value};
    const Case drawn = generate_case(op, options.run.seed, index, generate);
    members.push_back({kernel->name, drawn.with(ragged_spec(op) != nullptr ? "lengths" : "tokens", "1")});
  }
  return members;
}

// Plays a server under a random load.
class Scheduler {
 public:
  Scheduler(const KernelGroup& kernel_group, const Member& first, Random random) : random_(random) {
    const Narrowing& serves = kernel_group.front()->serves;
    const bool has_pages = is_paged(*first.settings.op);
    decodes_ = has_pages || decodes(*first.settings.op);
    has_graphs_ = first.settings.settings.at("launch") == "graph";
    pads_empty_ = has_pages || case_for(first.settings, serves, {{.length = 0}}, false).has_value();
    if (has_pages || (decodes_ && case_for(first.settings, serves, {{.length = 2}}, true)))
      window_ = random_.pick<Index>({1, 2, 3, 4, 4, 8});
    const Index page_size = has_pages ? first.settings.integer("page_size") : 0;
    // Prompts that end just short of a page leave its edge to the drafts.
    edges_ = has_pages ? std::vector<Index>{page_size - 2, page_size, 2 * page_size, 16}
                       : ragged_spec(find_op(kernel_group.back()->op))->edges;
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
    if (random_.chance(0.3)) pad(step, random_.pick<Index>({0, 0, 2, 5}));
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
    const Index full = step.action == Action::verify ? window_ : 1;
    if (has_graphs_ || random_.chance(0.5)) pad(step, pads_empty_ && random_.chance(0.4) ? 0 : full);
    if (has_graphs_) {
      // Few shapes, so that each graph is replayed.
      step.extra_rows = std::ssize(step.entries) * full;
      for (const Entry& entry : step.entries) step.extra_rows -= entry.tokens;
    }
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
  bool has_graphs_ = false;
  bool pads_empty_ = false;
  Index window_ = 1;
  Index most_requests_ = 1;
  Index started_ = 0;
  std::vector<Index> edges_;
};

}  // namespace

Schedule generate_schedule(const KernelGroup& kernel_group, Index index, const ScenarioOptions& options) {
  Schedule schedule{draw_members(kernel_group, index, options)};
  const Random random = Random(options.run.seed).fork("schedule").fork(kernel_group.front()->op).fork(index);
  schedule.steps = Scheduler(kernel_group, schedule.members.front(), random).draw(options.most_steps);
  return schedule;
}

}  // namespace radiance
