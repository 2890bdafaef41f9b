#include "radiance/core/settings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

#include "radiance/core/error.hpp"

namespace radiance {
namespace {

template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

}  // namespace

Index parse_integer(std::string_view text, std::string_view what) {
  if (const auto value = parse_number<Index>(text)) return *value;
  throw InputError(fmt::format("{} must be a whole number, not '{}'", what, text));
}

double parse_real(std::string_view text, std::string_view what) {
  if (const auto value = parse_number<double>(text); value && std::isfinite(*value)) return *value;
  throw InputError(fmt::format("{} must be a finite number, not '{}'", what, text));
}

std::vector<Index> parse_integers(std::string_view text, std::string_view what) {
  std::vector<Index> values;
  for (const std::string& piece : split(text, ",")) values.push_back(parse_integer(piece, what));
  return values;
}

std::pair<std::string, std::string> parse_assignment(std::string_view text) {
  const std::size_t equals = text.find('=');
  if (equals == 0 || equals == std::string_view::npos)
    throw InputError(fmt::format("expected NAME=VALUE, not '{}'", text));
  return {std::string(text.substr(0, equals)), std::string(text.substr(equals + 1))};
}

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  for (std::size_t begin = 0; begin < text.size();) {
    const std::size_t end = std::min(text.find_first_of(separators, begin), text.size());
    if (end > begin) pieces.emplace_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return pieces;
}

std::string join(const std::vector<std::string>& pieces, std::string_view separator) {
  return fmt::format("{}", fmt::join(pieces, separator));
}

std::string join_integers(const std::vector<Index>& values) { return fmt::format("{}", fmt::join(values, ",")); }

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return result;
}

bool contains(const std::vector<std::string>& values, std::string_view value) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

}  // namespace radiance
