#include "matrix.hpp"

namespace radiance::selftest {
namespace {

Index count_of(Span span, Index extent) { return span.count < 0 ? extent - span.begin : span.count; }
Index end_within(Span span, Index extent) { return std::min(span.begin + count_of(span, extent), extent); }

}  // namespace

Matrix Matrix::transposed() const {
  return tabulate(columns, rows, [&](Index i, Index j) { return (*this)(j, i); });
}

Matrix Matrix::block(Span row_span, Span column_span) const {
  Matrix result(count_of(row_span, rows), count_of(column_span, columns));
  for (Index i = row_span.begin; i < end_within(row_span, rows); ++i) {
    for (Index j = column_span.begin; j < end_within(column_span, columns); ++j)
      result(i - row_span.begin, j - column_span.begin) = (*this)(i, j);
  }
  return result;
}

void Matrix::paste(const Matrix& part, Index top, Index left) {
  for (Index i = 0; i < part.rows; ++i)
    std::copy_n(part.row(i), part.columns, values.data() + (top + i) * columns + left);
}

void Matrix::clear(Span row_span, Span column_span) {
  for (Index i = row_span.begin; i < end_within(row_span, rows); ++i) {
    for (Index j = column_span.begin; j < end_within(column_span, columns); ++j) (*this)(i, j) = 0;
  }
}

Matrix Matrix::scaled(const Matrix& factors) const {
  return tabulate(rows, columns, [&](Index i, Index j) { return (*this)(i, j) * factors[i]; });
}

Matrix Matrix::scaled(float factor) const {
  return mapped(*this, [=](float value) { return value * factor; });
}

}  // namespace radiance::selftest
