#include "radiance/check/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/locale/utf.hpp>
#include <set>

namespace radiance {
namespace {

// The C1 controls, which terminals obey as they do ESC; line breaks and marks that reorder text; and what XML forbids.
bool is_hidden(std::uint32_t code) {
  return (code >= 0x80 && code < 0xA0) || (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069) ||
         code == 0xFFFE || code == 0xFFFF;
}

}  // namespace

Index Report::count(Status status) const {
  Index total = std::ranges::count_if(results, [&](const Result& result) { return result.verdict.status == status; });
  for (const auto& [op, passes] : unlisted) total += status == Status::pass ? passes.count : 0;
  return total;
}

void Passes::add(const Verdict& verdict, Index times) {
  constexpr std::size_t most_notes = 64;
  count += times;
  margin = std::min(margin, verdict.margin);
  basis = std::max(basis, verdict.basis);
  for (const std::string& note : verdict.notes)
    notes[notes.size() < most_notes || notes.contains(note) ? note : "other notes, which --json lists"] += times;
  for (const std::string& rule : verdict.unchecked) unchecked[rule] += times;
}

std::vector<std::string> Report::shortfalls() const {
  // By kernel and op: whether any case was decided.
  std::map<std::pair<std::string, std::string>, bool> kernels;
  Index open = 0;
  for (const Result& result : results) {
    const Verdict& verdict = result.verdict;
    if (!result.kernel.empty())
      kernels[{result.kernel, result.op}] |= verdict.status == Status::pass || verdict.is_wrong();
    open += result.recorded && verdict.status == Status::inconclusive ? 1 : 0;
  }
  std::vector<std::string> reasons;
  if (is_cut_short) reasons.emplace_back("the work was cut short or is missing, so some of it was never judged");
  for (const auto& [kernel, is_decided] : kernels) {
    if (!is_decided) reasons.push_back(kernel.first + " passed no case" + (shard.count > 1 ? " of this shard" : ""));
  }
  if (open > 0) reasons.push_back(fmt::format("{} of the recorded calls showed nothing", open));
  if (reasons.empty() &&
      count(Status::pass) + count(Status::fail) + count(Status::crashed) + count(Status::coarse) == 0)
    reasons.emplace_back("no case passed or failed");
  return reasons;
}

std::map<std::string, Index> Report::unchecked() const {
  std::map<std::string, Index> rules;
  for (const Result& result : results) {
    if (result.verdict.status != Status::pass) continue;
    for (const std::string& rule : result.verdict.unchecked) ++rules[rule];
  }
  for (const auto& [op, passes] : unlisted) {
    for (const auto& [rule, count] : passes.unchecked) rules[rule] += count;
  }
  return rules;
}

std::vector<std::string> Report::to_accept() const {
  std::set<std::string> entries;
  for (const Result& result : results) {
    if (result.verdict.status == Status::coarse) entries.insert(result.verdict.accept);
  }
  std::vector<std::string> needed;
  std::ranges::copy_if(entries, std::back_inserter(needed), [&](const std::string& entry) {
    const std::string whole_op = entry.substr(0, entry.rfind(':')) + ":coarse";
    return entry == whole_op || !entries.contains(whole_op);
  });
  return needed;
}

int Report::exit_code() const {
  if (count(Status::fail) + count(Status::crashed) + count(Status::coarse) > 0) return 1;
  if (count(Status::unreadable) > 0) return 2;
  return shortfalls().empty() ? 0 : 3;
}

const Result* first_bad_call(const Report& report) {
  const Result* coarse = nullptr;
  for (const Result& result : report.results) {
    if (!result.recorded) continue;
    if (result.verdict.is_broken() || !result.bad_input.empty()) return &result;
    if (coarse == nullptr && result.verdict.status == Status::coarse) coarse = &result;
  }
  return coarse;
}

std::string printable(std::string_view text) {
  namespace utf = boost::locale::utf;
  std::string result;
  for (auto next = text.begin(); next != text.end();) {
    const auto start = next;
    const utf::code_point code = utf::utf_traits<char>::decode(next, text.end());
    if (code == utf::illegal || code == utf::incomplete || code < 0x20 || code == 0x7F) {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(*start));
      next = start + 1;
    } else if (is_hidden(code)) {
      result += fmt::format("\\u{:04x}", code);
    } else {
      result.append(start, next);
    }
  }
  return result;
}

std::string shell_word(std::string_view text) {
  constexpr std::string_view harmless = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:";
  if (!text.empty() && text.find_first_not_of(harmless) == std::string_view::npos) return std::string(text);
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? "'\\''" : std::string(1, letter);
  return word + "'";
}

}  // namespace radiance
