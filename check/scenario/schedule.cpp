// Schedules as text.
#include "radiance/check/schedule.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ledger.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"
#include "states.hpp"

namespace radiance {
namespace {

constexpr std::array<std::string_view, 4> action_names{"prefill", "decode", "verify", "free"};
constexpr std::string_view blanks = " \t\r";
constexpr Index most_tokens = 1 << 20;
constexpr Index most_drafts = 64;

Index count_between(std::string_view text, std::string_view what, Index least, Index most) {
  const Index count = parse_integer(text, what);
  if (count < least || count > most)
    throw InputError(fmt::format("{} must be from {} to {}, not {}", what, least, most, count));
  return count;
}

Entry parse_entry(Action action, const std::string& word) {
  const std::size_t equals = word.find('=');
  const std::string name = word.substr(0, equals);
  const auto is_plain = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  if (name.empty() || !std::ranges::all_of(name, is_plain))
    throw InputError(fmt::format("'{}' does not start with a request's name of letters, digits and _", word));
  const bool pads = lower_case(name) == "pad";
  if (pads && action == Action::free) throw InputError("a pad has no slot to free");
  Entry entry{pads ? "" : name};
  const bool takes_count = action == Action::prefill || action == Action::verify;
  if (equals == std::string::npos) {
    if (takes_count && !pads)
      throw InputError(
          fmt::format("'{0}' lacks its tokens, as in {0}=4{1}", word, action == Action::verify ? "/2" : ""));
    return entry;
  }
  if (!takes_count && !pads) throw InputError(fmt::format("'{}' has a count, but this step takes names alone", word));
  const std::string counts = word.substr(equals + 1);
  const std::size_t slash = action == Action::verify && !pads ? counts.find('/') : std::string::npos;
  entry.tokens = count_between(counts.substr(0, slash), "the tokens of " + name, pads ? 0 : 1,
                               action == Action::prefill ? most_tokens : most_drafts);
  if (action != Action::verify || pads) return entry;
  if (slash == std::string::npos)
    throw InputError(fmt::format("'{0}' lacks how many tokens are accepted, as in {0}/1", word));
  entry.accepted = count_between(counts.substr(slash + 1), "the accepted tokens of " + name, 1, entry.tokens);
  return entry;
}

Step parse_step(const std::vector<std::string>& words) {
  const auto* const action = std::ranges::find(action_names, lower_case(words.front()));
  if (action == action_names.end())
    throw InputError(
        fmt::format("a line starts with kernel, prefill, decode, verify or free, not '{}'", words.front()));
  Step step{static_cast<Action>(action - action_names.begin())};
  for (const std::string& word : std::span(words).subspan(1)) {
    if (lower_case(word).starts_with("extra_rows=")) {
      step.extra_rows = count_between(parse_assignment(word).second, "extra_rows", 0, most_tokens);
    } else {
      step.entries.push_back(parse_entry(step.action, word));
    }
  }
  return step;
}

Member parse_member(const std::vector<std::string>& words) {
  if (words.size() < 3) throw InputError("a kernel's line is: kernel NAME OP SETTING=VALUE ...");
  const Op& op = find_op(words[2]);
  if (!scenario::carries_state(op)) throw InputError(fmt::format("{} carries no state", op.name));
  Member member{words[1], parse_case(op, join({words.begin() + 2, words.end()}, " "))};
  for (const auto& [name, value] : Settings{{"lengths", "1"}, {"extra_rows", "0"}, {"tokens", "1"}}) {
    if (member.settings.settings.contains(name) && member.settings.settings.at(name) != value)
      throw InputError("lengths, tokens and extra_rows come from the steps, not from the kernel's line");
  }
  if (member.settings.settings.at("launch") == "alternate" || member.settings.settings.at("law") != "none")
    throw InputError("a schedule has no launch=alternate and no law; they are for single cases");
  return member;
}

}  // namespace

std::string Step::text() const {
  std::string line(action_names[static_cast<std::size_t>(action)]);
  for (const Entry& entry : entries) {
    const bool pads = entry.request.empty();
    line += " " + (pads ? "pad" : entry.request);
    if (pads ? entry.tokens != 1 : action == Action::prefill || action == Action::verify)
      line += fmt::format("={}", entry.tokens);
    if (!pads && action == Action::verify) line += fmt::format("/{}", entry.accepted);
  }
  return extra_rows > 0 ? fmt::format("{} extra_rows={}", line, extra_rows) : line;
}

std::string Schedule::text(std::string_view separator) const {
  std::vector<std::string> lines;
  lines.reserve(members.size() + steps.size());
  for (const Member& member : members)
    lines.push_back(fmt::format("kernel {} {}", member.kernel, member.settings.text()));
  for (const Step& step : steps) lines.push_back(step.text());
  return join(lines, separator);
}

Schedule parse_schedule(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) throw InputError("it is not UTF-8 text; save it as UTF-8");
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  Schedule schedule;
  scenario::Ledger ledger;
  for (Index number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(text.size(), line.size() + (text.substr(line.size()).starts_with("\r\n") ? 2 : 1)));
    try {
      for (const std::string& statement : split(line.substr(0, line.find('#')), ";")) {
        const std::vector<std::string> words = split(statement, blanks);
        if (words.empty()) continue;
        if (lower_case(words.front()) == "kernel") {
          schedule.members.push_back(parse_member(words));
        } else {
          ledger.advance(schedule.steps.emplace_back(parse_step(words)));
        }
      }
    } catch (const InputError& error) {
      throw InputError(fmt::format("line {}: {}", number, error.what()));
    }
  }
  if (schedule.members.empty()) throw InputError("the schedule has no kernel line");
  if (schedule.steps.empty()) throw InputError("the schedule has no step");
  return schedule;
}

}  // namespace radiance
