// How the self-test's kernels reach their operands.
#pragma once

#include "matrix.hpp"

namespace radiance::selftest {

struct Array;

/// How a kernel treats one of its operands. What is left null is done plainly.
struct Access {
  std::string_view name;
  /// The address of a row, from the operand's base and the row's offset in elements of `width` bytes.
  std::byte* (*address)(std::byte* base, Index offset, Index width) = nullptr;
  Matrix (*read)(Array array) = nullptr;
  void (*write)(Array array, const Matrix& values) = nullptr;
};

/// A strided part of an operand. Nothing checks bounds, as on a GPU.
struct Array {
  std::byte* base;
  Format format;
  Rounding rounding;
  Access access;
  Index rank;
  Position shape{};
  Position strides{};
  Index offset = 0;

  Array(const Tensor& tensor, Rounding store_rounding, const Access& special);

  /// Fixes an axis and drops it.
  Array at(Index axis, Index position) const;
  Array operator[](Index position) const { return at(0, position); }
  Array operator[](Span span) const;
  Array transposed() const;
  Index& columns() { return shape[rank - 1]; }

  Index integer() const;
  /// Of at most two axes; a vector is one row. Bytes are read as their codes.
  Matrix read() const { return access.read != nullptr ? access.read(*this) : load(); }
  void write(const Matrix& values) const { access.write != nullptr ? access.write(*this, values) : store(values); }
  void write_zeros() const;

  /// The plain forms of read and write. `store` writes all of `values`, whatever the shape.
  Matrix load() const;
  void store(const Matrix& values) const;

 private:
  std::byte* row_address(Index row) const;
};

}  // namespace radiance::selftest
