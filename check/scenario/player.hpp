#pragma once

#include <algorithm>
#include <array>
#include <deque>

#include "play.hpp"
#include "radiance/core/shared_memory.hpp"

namespace radiance::scenario {

struct Outcome {
  Verdict verdict;
  std::string kernel;  ///< The one that went wrong, if any did.
  std::size_t step = 0;

  bool fails_like(const Outcome& original) const {
    const Finding& wanted = original.verdict.findings.front();
    return kernel == original.kernel && std::ranges::any_of(verdict.findings, [&](const Finding& found) {
             return found.kind == wanted.kind && found.operand == wanted.operand;
           });
  }
};

/// Plays schedules side by side, in workers.
class Player {
 public:
  Player(const std::vector<Kernel>& kernels, Device& device, const JudgeOptions& judging, Isolation isolation);

  bool has_room() const;
  bool is_idle() const { return started_.empty(); }
  void start(const Schedule& schedule);
  /// The earliest of those that were started.
  std::pair<Schedule, Outcome> finish();
  /// Forgets those that were started.
  void cancel();

  /// Whether the process of the latest one had played others before it.
  bool had_history() const { return !workers_.earlier_requests().empty(); }
  /// Whether the latest one fails in a new process that plays the same others first.
  bool fails_again();

 private:
  static constexpr Index places = 256;
  using Places = std::array<Progress, places + 1>;  ///< The last is for schedules that are played again.

  struct Started {
    Schedule schedule;
    Index place;  ///< In `progress_`.
    std::string request;
    Workers::Ticket ticket;
  };

  const std::vector<Kernel>& kernels_;
  std::shared_ptr<Places> progress_ = shared_with_children<Places>();
  Index next_place_ = 0;
  std::deque<Started> started_;
  std::string latest_request_;
  Workers workers_;
};

}  // namespace radiance::scenario
