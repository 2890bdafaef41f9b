#include "radiance/check/report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <boost/locale/utf.hpp>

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
  if (is_cut_short) reasons.emplace_back("the work was cut short, so some of it was never judged");
  for (const auto& [kernel, is_decided] : kernels) {
    if (!is_decided) reasons.push_back(kernel.first + " passed no case" + (shard.count > 1 ? " of this shard" : ""));
  }
  if (open > 0) reasons.push_back(fmt::format("{} of the recorded calls showed nothing", open));
  if (reasons.empty() && count(Status::pass) + count(Status::fail) + count(Status::crashed) == 0)
    reasons.emplace_back("no case passed or failed");
  return reasons;
}

int Report::exit_code() const {
  if (count(Status::fail) + count(Status::crashed) > 0) return 1;
  if (count(Status::unreadable) > 0) return 2;
  return shortfalls().empty() ? 0 : 3;
}

const Result* first_bad_call(const Report& report) {
  const auto found = std::ranges::find_if(report.results, [](const Result& result) {
    return result.recorded && (result.verdict.is_wrong() || !result.bad_input.empty());
  });
  return found == report.results.end() ? nullptr : &*found;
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
