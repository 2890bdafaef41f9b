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

int Report::exit_code() const {
  if (count(Status::fail) + count(Status::crashed) > 0) return 1;
  if (count(Status::unreadable) > 0) return 2;
  const bool is_open = std::ranges::any_of(
      results, [](const Result& result) { return result.recorded && result.verdict.status == Status::inconclusive; });
  return is_open || count(Status::pass) == 0 ? 3 : 0;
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
