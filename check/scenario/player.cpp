#include "player.hpp"

#include <fmt/core.h>

#include "kernel_group.hpp"

namespace radiance::scenario {
namespace {

Isolation single_use(Isolation isolation) {
  isolation.is_single_use = true;
  return isolation;
}

}  // namespace

// A request is "PLACE=SCHEDULE". It gives kernels by their number, since not every name is a word.
Player::Player(const std::vector<Kernel>& kernels, Device& device, const JudgeOptions& judging, Isolation isolation)
    : kernels_(kernels),
      workers_(
          device,
          [this, &device, judging](const std::string& request) {
            const auto [place, text] = parse_assignment(request);
            Schedule schedule = parse_schedule(text);
            for (Member& member : schedule.members)
              member.kernel = kernels_[parse_integer(member.kernel, "the kernel")].name;
            return play(schedule, checked_group(schedule, kernels_), device, judging,
                        (*progress_)[parse_integer(place, "the place")]);
          },
          single_use(std::move(isolation))) {}

bool Player::has_room() const { return std::ssize(started_) < std::min(2 * workers_.width(), places); }

void Player::start(const Schedule& schedule) {
  const KernelGroup kernel_group = checked_group(schedule, kernels_);
  Schedule numbered = schedule;
  for (std::size_t i = 0; i < kernel_group.size(); ++i)
    numbered.members[i].kernel = std::to_string(kernel_group[i] - kernels_.data());
  const Index place = next_place_++ % places;
  (*progress_)[place] = {};
  started_.push_back({schedule, place, workers_.submit(fmt::format("{}={}", place, numbered.text()))});
}

std::pair<Schedule, Outcome> Player::finish() {
  const auto [schedule, place, ticket] = std::move(started_.front());
  started_.pop_front();
  Verdict verdict = workers_.wait(ticket);
  if (!verdict.is_wrong()) return {schedule, {std::move(verdict)}};
  const auto [step, member] = (*progress_)[place];
  const std::string& kernel = schedule.members.at(member).kernel;
  verdict.notes.insert(verdict.notes.begin(), fmt::format("{} went wrong in step {} of {}: {}", kernel, step + 1,
                                                          schedule.steps.size(), schedule.steps.at(step).text()));
  return {schedule, {std::move(verdict), kernel, step}};
}

}  // namespace radiance::scenario
