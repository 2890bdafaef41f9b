#include "ledger.hpp"

#include <fmt/format.h>

#include <set>

#include "radiance/core/error.hpp"

namespace radiance::scenario {

Placed Ledger::place(Action action, const Entry& entry) {
  const bool is_new = !requests_.contains(entry.request);
  if (is_new && action != Action::prefill)
    throw InputError(fmt::format("request {} is not live; a prefill starts it", entry.request));
  Request& request = requests_[entry.request];
  if (is_new && vacated_.empty()) {
    request.seat = seats_++;
  } else if (is_new) {
    // The seat freed last is taken first, so that dirty slots are reused at once.
    request.seat = vacated_.back();
    vacated_.pop_back();
  }
  if (action == Action::prefill && request.accepted > 1) {
    throw InputError(fmt::format(
        "request {} accepted {} tokens in its last step, and a prefill cannot roll back to them; decode it first",
        entry.request, request.accepted));
  }
  const Placed placed{
      {.length = entry.tokens, .fresh = is_new, .accepted = request.accepted}, request.seat, request.tokens};
  request.accepted = entry.accepted;
  request.tokens += action == Action::prefill ? entry.tokens : entry.accepted;
  if (action == Action::free) {
    vacated_.push_back(request.seat);
    requests_.erase(entry.request);
  }
  return placed;
}

std::vector<Placed> Ledger::advance(const Step& step) {
  std::vector<Placed> batch;
  std::set<std::string> seen;
  for (const Entry& entry : step.entries) {
    if (entry.request.empty()) {
      batch.push_back({{.length = entry.tokens, .padded = true}});
      continue;
    }
    if (!seen.insert(entry.request).second) throw InputError(fmt::format("the step names {} twice", entry.request));
    batch.push_back(place(step.action, entry));
  }
  if (seen.empty()) throw InputError("the step names no request");
  return batch;
}

}  // namespace radiance::scenario
