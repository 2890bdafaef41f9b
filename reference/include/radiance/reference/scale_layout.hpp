// The orders in which matrix units want their scales.
#pragma once

#include "radiance/core/expression.hpp"

namespace radiance {

/// A matrix of scales, padded and cut into tiles. Its row and its column are each written in three or fewer digits, and
/// `order` lists those digits as they vary in memory, the slowest first.
struct ScaleLayout {
  Index row_multiple = 1;
  Index column_multiple = 1;
  Shape row_digits;  ///< The radices of all but the first digit.
  Shape column_digits;
  Shape order = {0, 1};

  /// `name` is linear, blocked or aiter.
  static ScaleLayout named(std::string_view name);

  /// From the stored order to that of rows and columns, and back. Both keep the padded shape.
  Expression read(Expression stored) const;
  Expression write(Expression matrix) const;
  /// The place in C order of an entry, in a stored matrix of so many columns.
  Index offset(Index row, Index column, Index columns) const;

 private:
  Shape digits(const Shape& shape) const;
};

}  // namespace radiance
