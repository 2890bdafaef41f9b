#include "shrink.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "kernel_group.hpp"
#include "radiance/core/error.hpp"
#include "states.hpp"

namespace radiance::scenario {
namespace {

constexpr Index most_attempts = 800;

/// Candidates are edits, not copies, so that listing them costs little for a long schedule.
using Edit = std::function<void(Schedule&)>;

void drop_requests(Schedule& schedule, const std::function<bool(const std::string&)>& drops) {
  for (Step& step : schedule.steps)
    std::erase_if(step.entries, [&](const Entry& entry) { return drops(entry.request); });
}

void add_removals(const Schedule& schedule, std::vector<Edit>& edits) {
  for (Index i = 0; schedule.members.size() > 1 && i < std::ssize(schedule.members); ++i)
    edits.emplace_back([i](Schedule& s) { s.members.erase(s.members.begin() + i); });
  std::set<std::string> requests;
  for (const Step& step : schedule.steps) {
    for (const Entry& entry : step.entries) requests.insert(entry.request);
  }
  for (const std::string& request : requests)
    edits.emplace_back(
        [request](Schedule& s) { drop_requests(s, [&](const std::string& name) { return name == request; }); });
  const Index steps = std::ssize(schedule.steps);
  for (Index width = std::max<Index>(steps / 2, 1); width > 0; width /= 2) {
    for (Index first = steps - width; first >= 0; first -= width)
      edits.emplace_back([=](Schedule& s) { s.steps.erase(s.steps.begin() + first, s.steps.begin() + first + width); });
  }
}

void add_smaller_batches(const Schedule& schedule, std::vector<Edit>& edits) {
  for (std::size_t i = 0; i < schedule.steps.size(); ++i) {
    const Step& step = schedule.steps[i];
    if (step.extra_rows > 0) edits.emplace_back([i](Schedule& s) { s.steps[i].extra_rows /= 4; });
    if (step.action == Action::verify && std::ranges::max(step.entries, {}, &Entry::tokens).tokens == 1)
      edits.emplace_back([i](Schedule& s) { s.steps[i].action = Action::decode; });
    for (Index n = 0; n < std::ssize(step.entries); ++n) {
      const Entry& entry = step.entries[n];
      edits.emplace_back([=](Schedule& s) { s.steps[i].entries.erase(s.steps[i].entries.begin() + n); });
      for (const Index tokens : std::set<Index>{1, entry.tokens / 2, entry.tokens - 1}) {
        const Entry shorter{entry.request, tokens, std::min(entry.accepted, tokens)};
        if (tokens >= 1 && tokens < entry.tokens)
          edits.emplace_back([=](Schedule& s) { s.steps[i].entries[n] = shorter; });
      }
      if (entry.accepted > 1) edits.emplace_back([=](Schedule& s) { --s.steps[i].entries[n].accepted; });
    }
  }
}

// The partners follow the first kernel's sizes.
void add_simpler_settings(const Schedule& schedule, const KernelGroup& kernel_group, std::vector<Edit>& edits) {
  for (std::size_t i = 0; i < kernel_group.size(); ++i) {
    const Case& settings = schedule.members[i].settings;
    const Narrowing served =
        i == 0 ? jointly_served(kernel_group) : intersect(*settings.op, kernel_group[i]->serves, {});
    for (const Case& simpler : simpler_cases(settings, served)) {
      edits.emplace_back([=](Schedule& s) {
        s.members[i].settings = simpler;
        for (Member& partner : std::span(s.members).subspan(1)) {
          for (const auto& [name, value] : shared_settings(s.members.front().settings, *partner.settings.op))
            partner.settings.settings.at(name) = checked_value(*partner.settings.op, name, value);
        }
      });
    }
  }
}

// Nothing if the edit leaves a schedule that cannot be played.
std::optional<Schedule> edited(Schedule schedule, const Edit& edit, const std::vector<Kernel>& kernels) {
  try {
    edit(schedule);
    std::erase_if(schedule.steps, [](const Step& step) {
      return std::ranges::all_of(step.entries, &std::string::empty, &Entry::request);
    });
    jointly_served(checked_group(schedule, kernels));
    return schedule.steps.empty() ? std::nullopt : std::optional(std::move(schedule));
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

Schedule shrink_schedule(Schedule failing, const std::vector<Kernel>& kernels,
                         const std::function<bool(const Schedule&)>& still_fails) {
  const auto edits_of = [&](const Schedule& schedule) {
    std::vector<Edit> edits;
    add_removals(schedule, edits);
    add_smaller_batches(schedule, edits);
    add_simpler_settings(schedule, checked_group(schedule, kernels), edits);
    return edits;
  };
  if (!edited(failing, [](Schedule&) {}, kernels)) return failing;
  std::set<std::string> tried{failing.text()};
  for (bool progressed = true; std::exchange(progressed, false);) {
    std::vector<Edit> edits = edits_of(failing);
    // After a success, the edit that has moved into this place is the next to try.
    for (std::size_t i = 0; i < edits.size() && std::ssize(tried) <= most_attempts;) {
      std::optional<Schedule> candidate = edited(failing, edits[i], kernels);
      if (!candidate || !tried.insert(candidate->text()).second || !still_fails(*candidate)) {
        ++i;
        continue;
      }
      failing = std::move(*candidate);
      edits = edits_of(failing);
      progressed = true;
    }
  }
  return failing;
}

}  // namespace radiance::scenario
