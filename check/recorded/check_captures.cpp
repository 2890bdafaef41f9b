#include <fmt/format.h>

#include <algorithm>

#include "bad_input.hpp"
#include "file_batch.hpp"

namespace radiance {
namespace {

// Wrong outputs are followed from this many failures, each through the rest of its step and the next one.
constexpr Index most_failures_followed = 8;
constexpr Index most_calls_followed = 2048;

class Checker {
 public:
  Checker(const Paths& files, const Recordings& recordings, const JudgeOptions& options)
      : files_(files), recordings_(recordings), options_(options), list_(std::ssize(files), recordings.lists_passes) {}

  Report run() && {
    for_each_file(
        std::ssize(files_), [&](Index index) { return files_[index]; },
        [&](Index index) { list_.enter(index, judge_file(index, first_pass())); }, recordings_.progress);
    follow_failures();
    if (list_.is_long()) restore_pictures();
    return std::move(list_).close();
  }

 private:
  struct Source {
    Index index;
    Trace trace;
  };

  JudgeOptions first_pass() const {
    JudgeOptions options = options_;
    options.detail = options.detail && !list_.is_long();
    return options;
  }

  Result judge_file(Index index, const JudgeOptions& options) const {
    try {
      const Capture capture = recordings_.read(files_[index]);
      const Call call = recorded_call(capture);
      Result result{.op = call.op().name,
                    .subject = files_[index].string(),
                    .recorded = true,
                    .verdict = judge_recorded(capture, call, options),
                    .meta = call.capture().meta};
      // A NaN that leaves every output bounded sits in padding, where it may.
      if (std::ranges::any_of(result.verdict.outputs, &OutputSummary::unbounded))
        result.bad_input = non_finite_input(call);
      return result;
    } catch (const std::exception& error) {
      return unreadable(files_[index], error);
    }
  }

  // Runs `task` on the calls of some files again. One that can no longer be read keeps the result that it has.
  void revisit(const std::vector<Index>& indices, const std::function<void(Index, const Call&)>& task) const {
    for_each_file(
        std::ssize(indices), [&](Index i) { return files_[indices[i]]; },
        [&](Index i) {
          try {
            task(indices[i], recorded_call(recordings_.read(files_[indices[i]])));
          } catch (const std::exception&) {
            return;
          }
        });
  }

  bool may_feed(Index source, Index later) const {
    const CallOrder& from = list_.moment(source);
    const CallOrder& to = list_.moment(later);
    return from.rank == to.rank && to.step - from.step <= 1 && std::pair(from, source) < std::pair(to, later);
  }

  // A right kernel passes on wrong inputs, so the verdicts alone do not show how far a fault spread.
  void follow_failures() {
    std::vector<Source> sources;
    if (files_.size() < 2) return;
    for (const Index failed : list_.first_wrong(most_failures_followed)) {
      // A coarse output is no bad input to the next call.
      if (!list_.find(failed)->verdict.is_broken()) break;
      revisit({failed}, [&](Index, const Call& call) {
        for (Trace& trace : traces_of(call, list_.find(failed)->verdict)) {
          // Files from no server may be one call on several kernels, and share the inputs that this one left in place.
          if (list_.moment(failed).step >= 0 || !input_holding(call, trace))
            sources.push_back({failed, std::move(trace)});
        }
      });
    }
    std::vector<Index> later = list_.order();
    std::erase_if(later, [&](Index index) {
      return std::ranges::none_of(sources, [&](const Source& source) { return may_feed(source.index, index); });
    });
    later.resize(std::min(std::ssize(later), most_calls_followed));
    revisit(later, [&](Index index, const Call& call) {
      for (const Source& source : sources) {
        const auto input = may_feed(source.index, index) ? input_holding(call, source.trace) : std::nullopt;
        if (input) return blame(index, *input, source);
      }
    });
  }

  void blame(Index index, const std::string& input, const Source& source) {
    const Result& failed = *list_.find(source.index);
    const std::string moment = describe_order(failed.meta);
    const std::string cause = fmt::format("inputs/{} holds the wrong {} of the failed {} ({})", input,
                                          source.trace.operand, failed.op, moment.empty() ? failed.subject : moment);
    if (Result* const result = list_.find(index)) {
      result->bad_input += (result->bad_input.empty() ? "" : "; ") + cause;
      return;
    }
    Result result = judge_file(index, first_pass());
    if (result.verdict.status != Status::pass) return;
    result.bad_input = cause;
    list_.uncount(result);
    list_.enter(index, std::move(result));
  }

  // The first failures, and each op's closest pass, are judged again for their maps.
  void restore_pictures() {
    std::vector<Index> drawn = list_.first_wrong(options_.detail ? most_failures_drawn : 3);
    std::map<std::string, Index> closest;
    for (Index index = 0; options_.detail && index < std::ssize(files_); ++index) {
      const Result* const result = list_.find(index);
      if (result == nullptr || result->verdict.status != Status::pass) continue;
      Index& kept = closest.emplace(result->op, index).first->second;
      if (result->verdict.margin < list_.find(kept)->verdict.margin) kept = index;
    }
    for (const auto& [op, index] : closest) drawn.push_back(index);
    for_each_file(
        std::ssize(drawn), [&](Index i) { return files_[drawn[i]]; },
        [&](Index i) {
          Result again = judge_file(drawn[i], options_);
          if (again.verdict.status != Status::unreadable) list_.find(drawn[i])->verdict = std::move(again.verdict);
        });
  }

  const Paths& files_;
  const Recordings& recordings_;
  const JudgeOptions& options_;
  ResultList list_;
};

}  // namespace

Report check_captures(const Paths& files, const Recordings& recordings, const JudgeOptions& options) {
  return Checker(files, recordings, options).run();
}

}  // namespace radiance
