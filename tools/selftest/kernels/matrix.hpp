// Small dense f32 matrices: the registers of the self-test's kernels.
#pragma once

#include <algorithm>
#include <vector>

#include "radiance/core/region.hpp"

namespace radiance::selftest {

/// Row-major. A vector is one row or one column, and takes a single index.
struct Matrix {
  Index rows = 0;
  Index columns = 0;
  std::vector<float> values;

  Matrix(Index height, Index width) : rows(height), columns(width), values(height * width) {}

  float& operator()(Index i, Index j) { return values[i * columns + j]; }
  float operator()(Index i, Index j) const { return values[i * columns + j]; }
  float& operator[](Index i) { return values[i]; }
  float operator[](Index i) const { return values[i]; }
  const float* row(Index i) const { return values.data() + i * columns; }

  Matrix transposed() const;
  /// Cells beyond this matrix are zero.
  Matrix block(Span row_span, Span column_span = all) const;
  void paste(const Matrix& part, Index top, Index left);
  /// Zeroes whatever part of the block exists.
  void clear(Span row_span, Span column_span = all);
  /// Multiplies row i by `factors[i]`.
  Matrix scaled(const Matrix& factors) const;
  Matrix scaled(float factor) const;
};

template <class Cell>
Matrix tabulate(Index rows, Index columns, Cell cell) {
  Matrix result(rows, columns);
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < columns; ++j) result(i, j) = cell(i, j);
  }
  return result;
}

template <class Function>
Matrix mapped(Matrix matrix, Function function) {
  for (float& value : matrix.values) value = function(value);
  return matrix;
}

}  // namespace radiance::selftest
