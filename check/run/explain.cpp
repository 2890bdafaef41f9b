#include "explain.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "diagnose.hpp"
#include "radiance/fixtures/plan.hpp"

namespace radiance {
namespace {

// A hang costs a timeout, and a GPU fault or a fresh process a new context, so their shrinking is bounded.
constexpr Index most_hangs_while_shrinking = 12;
constexpr double time_scale_while_shrinking_a_hang = 0.1;
constexpr std::chrono::seconds longest_costly_shrinking{20};

constexpr const char* repeats_for_a_race = "50";

std::string kind_of(const Verdict& verdict, const Finding& finding) {
  return is_hang(verdict) ? "hang" : finding.kind + " " + finding.operand;
}

class Explanation {
 public:
  Explanation(Attempts& attempts, const Attempt& failure, const Narrowing& serves, Result& result)
      : attempts_(attempts),
        workers_(attempts.workers),
        failure_(failure),
        failing_(failure.tried),
        serves_(serves),
        result_(result),
        kind_(kind_of(failure.verdict)),
        tried_{{failing_.settings, failure.verdict}} {}

  std::vector<std::string> advice;

  void run(bool shrinks) {
    set_rerun({result_.subject});
    if (workers_.has_lost_device()) return note("this left the device unusable in this process, so the run ends here");
    // To wait for a hang a second time would show nothing if its process was fresh.
    const bool is_settled = is_hang(failure_.verdict) && failure_.earlier.empty();
    const std::optional<Rerun> rerun = is_settled
                                           ? Rerun{.is_confirmed = true}
                                           : find_rerun(workers_, attempts_.request(failing_, false), failure_.earlier,
                                                        [&](const Verdict& verdict) { return fails(verdict); });
    if (!rerun && !result_.rerun.empty()) note("the rerun was not confirmed, since there was no fresh process for it");
    if (rerun && !rerun->note.empty()) note(rerun->note);
    if (rerun && rerun->requests.size() > 1) return keep_earlier_cases(rerun->requests, shrinks);
    if (rerun && !rerun->is_confirmed) try_repeats();
    if (!shrinks) return;
    if (rerun && rerun->is_confirmed && !is_hang(failure_.verdict)) try_twice();
    shrink_and_diagnose();
  }

 private:
  // In a smaller case a fault may hide within the coarse bounds, and its rerun would then offer to accept it.
  bool fails(const Verdict& verdict) const {
    if (verdict.is_broken() != failure_.verdict.is_broken()) return false;
    return std::ranges::any_of(verdict.findings,
                               [&](const Finding& finding) { return kind_of(verdict, finding) == kind_; });
  }
  void note(std::string text) { result_.verdict.notes.push_back(std::move(text)); }

  void set_rerun(const std::vector<std::string>& lines) {
    result_.rerun = attempts_.run.options.rerun_command;
    if (result_.rerun.empty()) return;
    for (const std::string& line : lines) result_.rerun += " --case " + shell_word(line);
  }

  // Such a failure is not shrunk, since each attempt would change what the next one meets.
  void keep_earlier_cases(std::vector<std::string> lines, bool shrinks) {
    std::ranges::transform(lines, lines.begin(), case_line_of);
    set_rerun(lines);
    if (result_.rerun.empty()) note(fmt::format(R"(to see it again, run case=["{}"])", join(lines, R"(", ")")));
    if (shrinks) result_.shrunk = Shrunk{result_.subject, failure_.verdict};
    lines.pop_back();
    result_.meta[earlier_cases] = join(lines, "\n");
  }

  void try_repeats() {
    const Case repeated = failing_.with("repeats", repeats_for_a_race);
    if (!fails(workers_.run_afresh({attempts_.request(repeated, false)}).value_or(Verdict()))) return;
    set_rerun({repeated.text()});
    note(fmt::format("it did fail in a fresh process with repeats={}", repeats_for_a_race));
  }

  void try_twice() {
    const std::string request = attempts_.request(failing_, false);
    const std::optional<Verdict> second = workers_.run_afresh({request, request});
    needs_fresh_processes_ = second && !second->is_wrong();
    if (needs_fresh_processes_)
      note(
          "it passes when run a second time in one process, so look at what a first call does, such as autotuning, "
          "or for a race");
  }

  const Verdict& verdict_on(const Case& candidate) {
    static const Verdict unknown{.status = Status::inconclusive};
    if (const auto known = tried_.find(candidate.settings); known != tried_.end()) return known->second;
    const bool is_costly = failure_.verdict.status == Status::crashed || needs_fresh_processes_;
    const bool is_late = is_costly && std::chrono::steady_clock::now() > deadline_;
    if (is_late || has_faulted_ || hangs_ >= most_hangs_while_shrinking || workers_.has_lost_device()) return unknown;
    const double time_scale = is_hang(failure_.verdict) ? time_scale_while_shrinking_a_hang : 1;
    Verdict& verdict = tried_[candidate.settings];
    if (needs_fresh_processes_) {
      verdict = workers_.run_afresh({attempts_.request(candidate, false)}).value_or(unknown);
    } else {
      const Attempt attempt = attempts_.wait(candidate, attempts_.submit(candidate, false, time_scale));
      verdict = attempt.untested.empty() ? attempt.verdict : unknown;
    }
    hangs_ += is_hang(verdict) ? 1 : 0;
    has_faulted_ = attempts_.is_unsafe_to_repeat(verdict);
    return verdict;
  }

  bool passes(const Case& changed) {
    const Verdict& verdict = verdict_on(changed);
    // The smallest case that crashes may compute nothing.
    if (failure_.verdict.status == Status::crashed && verdict.status == Status::inconclusive) return true;
    return verdict.status == Status::pass && !contains(verdict.marks, mark::law_not_tested);
  }

  // What fails in the launch that comes first needs that launch's values, and neither a graph nor a second call.
  Case as_one_launch() {
    const Case direct = reseeded(failing_).with("launch", "eager");
    const bool is_first = contains(failure_.verdict.marks, mark::first_launch);
    const std::vector<std::string>* const served = allowed_values(serves_, "launch");
    return is_first && (served == nullptr || contains(*served, "eager")) && fails(verdict_on(direct)) ? direct
                                                                                                      : failing_;
  }

  void shrink_and_diagnose() {
    deadline_ = std::chrono::steady_clock::now() + longest_costly_shrinking;
    Case smallest =
        shrink(as_one_launch(), [&](const Case& candidate) { return fails(verdict_on(candidate)); }, serves_);
    Verdict verdict = tried_.at(smallest.settings);
    if (!workers_.has_lost_device() && (!is_hang(verdict) || smallest.settings != failing_.settings)) {
      std::optional<Verdict> again = workers_.run_afresh({attempts_.request(smallest)});
      if (!again) again = workers_.run(attempts_.request(smallest));
      if (again->is_wrong()) {
        verdict = std::move(*again);
      } else if (is_hang(verdict)) {
        // It was only too slow for the shortened timeout.
        smallest = failing_;
        verdict = failure_.verdict;
      } else {
        result_.shrunk = Shrunk{result_.subject, failure_.verdict};
        return note(
            fmt::format("it also failed on '{}', but not on every run, which points to a race or to something "
                        "that earlier calls leave behind",
                        smallest.text()));
      }
    }
    result_.shrunk = Shrunk{smallest.text(), std::move(verdict)};
    set_rerun({smallest.text()});
    std::ranges::move(diagnose(failing_, failure_.verdict.findings.front(), smallest, result_.shrunk->verdict, serves_,
                               [&](const Case& changed) { return passes(changed); }),
                      std::back_inserter(result_.verdict.notes));
    advise(smallest);
  }

  void advise(const Case& smallest) {
    const std::string name = attempts_.run.name();
    for (const ParamSpec& param : smallest.op->params) {
      if (serves_.contains(param.name) || !smallest.settings.contains(param.name)) continue;
      const auto served = std::ranges::find_if(param.values, [&](const std::string& value) {
        const Case changed = smallest.with(param.name, value);
        const Case whole = failing_.with(param.name, value);
        return is_consistent(changed) && is_consistent(whole) && passes(changed) && passes(whole);
      });
      if (served == param.values.end()) continue;
      advice.push_back(fmt::format(
          R"({0} passes that case with {1}={2}. If it is meant to serve nothing else, declare {1}="{2}", or decline the rest)",
          name, param.name, *served));
    }
    if (workers_.has_lost_device() || is_hang(failure_.verdict)) return;
    if (const std::optional<Verdict> near = attempts_.with_narrow_gaps(smallest);
        near && near->status == Status::pass) {
      advice.emplace_back(
          "a kernel that keeps 32-bit offsets on purpose declares far_offsets=False, or is run with --no-far-offsets");
    }
  }

  Attempts& attempts_;
  Workers& workers_;
  const Attempt& failure_;
  const Case& failing_;
  const Narrowing& serves_;
  Result& result_;
  std::string kind_;
  std::map<Settings, Verdict> tried_;
  std::chrono::steady_clock::time_point deadline_;
  Index hangs_ = 0;
  bool has_faulted_ = false;
  bool needs_fresh_processes_ = false;
};

}  // namespace

std::string kind_of(const Verdict& verdict) { return kind_of(verdict, verdict.findings.front()); }

std::vector<std::string> explain(Attempts& attempts, const Attempt& failure, const Narrowing& serves, bool shrinks,
                                 Result& result) {
  Explanation explanation(attempts, failure, serves, result);
  explanation.run(shrinks);
  return explanation.advice;
}

}  // namespace radiance
