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

/// Plays schedules side by side, each in a fresh worker.
class Player {
 public:
  Player(const std::vector<Kernel>& kernels, Device& device, const JudgeOptions& judging, Isolation isolation);

  bool has_room() const;
  bool is_idle() const { return started_.empty(); }
  void start(const Schedule& schedule);
  /// The earliest of those that were started.
  std::pair<Schedule, Outcome> finish();

 private:
  static constexpr Index places = 256;
  using Places = std::array<Progress, places>;

  struct Started {
    Schedule schedule;
    Index place;  ///< In `progress_`.
    Workers::Ticket ticket;
  };

  const std::vector<Kernel>& kernels_;
  std::shared_ptr<Places> progress_ = shared_with_children<Places>();
  Index next_place_ = 0;
  std::deque<Started> started_;
  Workers workers_;
};

}  // namespace radiance::scenario
