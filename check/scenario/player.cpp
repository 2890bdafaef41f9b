#include "player.hpp"

#include <fmt/format.h>

#include <utility>

#include "kernel_group.hpp"

namespace radiance::scenario {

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
          std::move(isolation)) {}

bool Player::has_room() const { return std::ssize(started_) < std::min(2 * workers_.width(), places); }

void Player::start(const Schedule& schedule) {
  const KernelGroup kernel_group = checked_group(schedule, kernels_);
  Schedule numbered = schedule;
  for (std::size_t i = 0; i < kernel_group.size(); ++i)
    numbered.members[i].kernel = std::to_string(kernel_group[i] - kernels_.data());
  const Index place = next_place_++ % places;
  (*progress_)[place] = {};
  const std::string request = fmt::format("{}={}", place, numbered.text());
  started_.push_back({schedule, place, request, workers_.submit(request)});
}

std::pair<Schedule, Outcome> Player::finish() {
  const auto [schedule, place, request, ticket] = std::move(started_.front());
  latest_request_ = request;
  started_.pop_front();
  Verdict verdict = workers_.wait(ticket);
  if (!verdict.is_wrong()) return {schedule, {std::move(verdict)}};
  const auto [step, member] = (*progress_)[place];
  const std::string& kernel = schedule.members.at(member).kernel;
  verdict.notes.insert(verdict.notes.begin(), fmt::format("{} went wrong in step {} of {}: {}", kernel, step + 1,
                                                          schedule.steps.size(), schedule.steps.at(step).text()));
  return {schedule, {std::move(verdict), kernel, step}};
}

void Player::cancel() {
  for (const Started& started : std::exchange(started_, {})) workers_.cancel(started.ticket);
}

bool Player::fails_again() {
  std::vector<std::string> requests = workers_.earlier_requests();
  requests.push_back(latest_request_);
  // The earlier places may be in use again.
  for (std::string& request : requests) request = fmt::format("{}={}", places, parse_assignment(request).second);
  return workers_.run_afresh(requests).value_or(Verdict()).is_wrong();
}

}  // namespace radiance::scenario
