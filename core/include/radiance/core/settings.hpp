#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "radiance/core/tensor.hpp"

namespace radiance {

/// Named values kept as text, so that one type serves case lines, parameters and provenance.
using Settings = std::map<std::string, std::string, std::less<>>;

/// The values that generated cases may take, by setting. A setting that is not named is free.
using Narrowing = std::map<std::string, std::vector<std::string>, std::less<>>;

/// Each throws an InputError that names `what`.
Index parse_integer(std::string_view text, std::string_view what);
double parse_real(std::string_view text, std::string_view what);
std::vector<Index> parse_integers(std::string_view text, std::string_view what);
std::pair<std::string, std::string> parse_assignment(std::string_view text);

/// Splits at any of `separators` and drops empty pieces.
std::vector<std::string> split(std::string_view text, std::string_view separators);
std::string join(const std::vector<std::string>& pieces, std::string_view separator);
std::string join_integers(const std::vector<Index>& values);
std::string lower_case(std::string_view text);
bool contains(const std::vector<std::string>& values, std::string_view value);

}  // namespace radiance
