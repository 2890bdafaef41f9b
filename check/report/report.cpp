#include "radiance/check/report.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace radiance {

Index Report::count(Status status) const {
  return std::ranges::count_if(results, [&](const Result& result) { return result.verdict.status == status; });
}

int Report::exit_code() const {
  if (count(Status::fail) + count(Status::crashed) > 0) return 1;
  if (count(Status::unreadable) > 0) return 2;
  const bool is_open = std::ranges::any_of(
      results, [](const Result& result) { return result.recorded && result.verdict.status == Status::inconclusive; });
  return is_open || count(Status::pass) == 0 ? 3 : 0;
}

std::string printable(std::string_view text) {
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    // C2 80 to C2 9F are the C1 controls, which terminals obey as they do ESC.
    const bool is_c1 = byte == 0xC2 && i + 1 < text.size() && static_cast<unsigned char>(text[i + 1]) < 0xA0;
    if (is_c1) {
      result += fmt::format("\\u{:04x}", static_cast<unsigned char>(text[++i]));
    } else {
      result += byte < 0x20 || byte == 0x7F ? fmt::format("\\x{:02x}", byte) : std::string(1, text[i]);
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
