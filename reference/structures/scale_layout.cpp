#include "radiance/reference/scale_layout.hpp"

#include <array>

namespace radiance {

ScaleLayout ScaleLayout::named(std::string_view name) {
  if (name == "blocked") return {128, 4, {4, 32}, {4}, {0, 3, 2, 1, 4}};
  if (name == "aiter") return {256, 8, {2, 16}, {2, 4}, {0, 3, 5, 2, 4, 1}};
  return {};
}

Shape ScaleLayout::digits(const Shape& shape) const {
  Shape radices{shape[0] / element_count(row_digits)};
  radices.insert(radices.end(), row_digits.begin(), row_digits.end());
  radices.push_back(shape[1] / element_count(column_digits));
  radices.insert(radices.end(), column_digits.begin(), column_digits.end());
  return radices;
}

Expression ScaleLayout::read(Expression stored) const {
  const Shape radices = digits(stored.shape());
  Shape in_memory;
  Shape places(order.size());
  for (const Index digit : order) {
    places[digit] = std::ssize(in_memory);
    in_memory.push_back(radices[digit]);
  }
  return reshape(permute(reshape(stored, in_memory), places), stored.shape());
}

Expression ScaleLayout::write(Expression matrix) const {
  return reshape(permute(reshape(matrix, digits(matrix.shape())), order), matrix.shape());
}

Index ScaleLayout::offset(Index row, Index column, Index columns) const {
  std::array<Index, 6> values{};
  std::array<Index, 6> radices{};
  const auto write_digits = [&](Index number, const Shape& later, std::size_t first) {
    for (std::size_t i = later.size(); i > 0; number /= later[--i]) {
      radices[first + i] = later[i - 1];
      values[first + i] = number % later[i - 1];
    }
    values[first] = number;
  };
  write_digits(row, row_digits, 0);
  write_digits(column, column_digits, row_digits.size() + 1);
  radices[row_digits.size() + 1] = columns / element_count(column_digits);
  Index place = 0;
  for (const Index digit : order) place = place * radices[digit] + values[digit];
  return place;
}

}  // namespace radiance
