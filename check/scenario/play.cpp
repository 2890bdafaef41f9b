// Plays the server: runs each step's calls, and judges them.
#include "play.hpp"

#include <algorithm>
#include <deque>

#include "graphs.hpp"
#include "serving.hpp"
#include "states.hpp"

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
      : group_(kernel_group), options_(options), totals_(kernel_group.size()) {
    for (const Kernel* kernel : kernel_group) launchers_.emplace_back(*kernel, device);
    Ledger ledger;
    std::map<std::string, Index> counts;
    for (const Step& step : schedule.steps) {
      const std::string& request = std::ranges::max_element(step.entries, {}, &Entry::request)->request;
      turns_.push_back({step, ledger.advance(step), request, counts[request]++});
    }
    serving_ = is_paged(*schedule.members.front().settings.op) ? serve_pages(schedule, turns_)
                                                               : serve_slots(schedule, kernel_group, turns_);
  }

  Verdict play(Progress& progress) {
    // A later step may be wrong, so the first coarse one waits.
    std::optional<std::pair<Verdict, Progress>> coarse;
    for (std::size_t number = 0; number < turns_.size(); ++number) {
      const Turn& turn = turns_[number];
      for (const std::size_t member : serving_->begin(turn)) {
        progress = {number, member};
        Verdict verdict = call(turn, member);
        if (verdict.is_broken()) {
          std::ranges::move(serving_->describe(turn, member), std::back_inserter(verdict.notes));
          return verdict;
        }
        if (!verdict.is_wrong()) {
          absorb(totals_[member], verdict);
        } else if (!coarse) {
          coarse = {std::move(verdict), progress};
        }
      }
      serving_->end(turn);
    }
    if (!coarse) return overall();
    progress = coarse->second;
    return coarse->first;
  }

 private:
  Verdict call(const Turn& turn, std::size_t member) {
    const std::optional<Fixture> fixture = serving_->call_of(turn, member);
    if (!fixture) return {.status = Status::declined, .notes = {"it serves no mode that such a step needs"}};
    const auto [verdict, outcome] = launchers_[member].run(*fixture, options_);
    if (outcome) serving_->collect(turn, *outcome);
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

  const KernelGroup& group_;
  const JudgeOptions& options_;
  std::vector<std::optional<Verdict>> totals_;
  std::vector<Turn> turns_;
  std::deque<Graphs> launchers_;
  std::unique_ptr<Serving> serving_;
};

}  // namespace

Verdict play(const Schedule& schedule, const KernelGroup& kernel_group, Device& device, const JudgeOptions& options,
             Progress& progress) {
  return Server(schedule, kernel_group, device, options).play(progress);
}

}  // namespace radiance::scenario
