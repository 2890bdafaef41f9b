// Plain matrices of f32 or fp64, and their products.
#pragma once

#include "radiance/reference/sums.hpp"

namespace radiance::numerics {

/// Copies share their storage.
template <class T>
struct Dense {
  T* data = nullptr;
  Index rows = 0;
  Index columns = 0;
  Index pitch = 0;
  std::shared_ptr<double> storage;

  /// Uninitialised.
  static Dense allocate(Index rows, Index columns) {
    Balls room = Balls::allocate(1, ceil_div(rows * columns * Index{sizeof(T)}, sizeof(double)), 1);
    return {new (room.mid) T[rows * columns], rows, columns, columns, std::move(room.storage)};
  }
  static Dense zeros(Index rows, Index columns) {
    Dense result = allocate(rows, columns);
    std::fill_n(result.data, rows * columns, T{0});
    return result;
  }

  T* operator[](Index row) const { return data + row * pitch; }
  /// A view, which does not keep the storage alive.
  Dense part(Span down, Span across = all) const {
    return {(*this)[down.begin] + across.begin, down.count < 0 ? rows : down.count,
            across.count < 0 ? columns : across.count, pitch};
  }
};

inline Dense<double> dense(const Balls& balls) {
  return {balls.mid, balls.rows, balls.columns, balls.columns, balls.storage};
}

template <class To, class From>
void copy(const Dense<From>& source, const Dense<To>& destination) {
  for (Index row = 0; row < source.rows; ++row) {
    const From* const from = source[row];
    To* __restrict const to = destination[row];
    for (Index i = 0; i < source.columns; ++i) to[i] = static_cast<To>(from[i]);
  }
}

template <class To, class From>
Dense<To> copy_as(const Dense<From>& source) {
  Dense<To> result = Dense<To>::allocate(source.rows, source.columns);
  copy(source, result);
  return result;
}

template <class T>
void transpose(const Dense<T>& source, const Dense<T>& destination);

enum class Write : std::uint8_t {
  replace,
  add,
  lower,  ///< Replaces the cells up to the diagonal. Those above it get their values or zeros.
};

template <class T>
void multiply(const Dense<T>& destination, const Dense<T>& left, const Dense<T>& right, Transpose which, Write write);

/// left * transpose(right) with the rows taken where they lie, which pays if one factor has few. The rows are whole
/// vectors. Each lane sums its terms in order, and the lanes are summed as a tree.
template <class T>
void multiply_rows(const Dense<T>& destination, const Dense<T>& left, const Dense<T>& right, Write write);

/// Whether this processor has `multiply_pairs`.
bool can_multiply_pairs();
/// left * right, where each cell holds two bf16 terms of its sum. It rounds no more often than `multiply`, and flushes
/// subnormals. The rows of `right` are whole vectors.
void multiply_pairs(const Dense<float>& destination, const Dense<float>& left, const Dense<float>& right, Write write);

template <class T>
Dense<T> product(const Dense<T>& left, const Dense<T>& right, Transpose which = Transpose::neither,
                 Write write = Write::replace) {
  Dense<T> result = Dense<T>::allocate(which == Transpose::left ? left.columns : left.rows,
                                       which == Transpose::right ? right.rows : right.columns);
  multiply(result, left, right, which, write);
  return result;
}

}  // namespace radiance::numerics
