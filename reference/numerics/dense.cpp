// Tiles are small and already in cache. A general library packs both factors first, which then costs a third as much as
// the arithmetic, and it cannot skip a triangle.
#include "dense.hpp"

#include <algorithm>

#include "lanes.hpp"
#include "lookahead.hpp"

namespace radiance::numerics {
namespace {

// A block of sums fills three quarters of the registers.
constexpr Index block_height = vector_registers / 4;
constexpr Index block_breadth = 3;

// The last `count` terms that a block needs of each of its rows of the left factor.
template <class T>
struct LeftRows {
  const T* rows[block_height];
  Index step;
  Index count;
};

template <class T>
void write_lanes(T* destination, Lanes<T> sums, Index count, bool adds) {
  if (count >= width<T>) return store_lanes(destination, adds ? load_lanes<T>(destination) + sums : sums);
  for (Index i = 0; i < count; ++i) destination[i] = adds ? destination[i] + sums[i] : sums[i];
}

struct AddProduct {
  template <class T>
  static void to(Lanes<T>& sums, T left, Lanes<T> right) {
    sums += left * right;
  }
};

// Not every processor with AVX-512 has this instruction, so the compiler is not told of it.
struct AddPairOfProducts {
  template <class T>
  static void to([[maybe_unused]] Lanes<T>& sums, [[maybe_unused]] T left, [[maybe_unused]] Lanes<T> right) {
#ifdef __AVX512F__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(_mm512_set1_ps(left)), "v"(right));
#endif
  }
};

template <class T, Index Breadth, class Add>
void multiply_block(const Dense<T>& destination, const LeftRows<T>& left, const T* right, Index pitch, bool adds) {
  Lanes<T> sums[block_height][Breadth];
#pragma GCC unroll 24
  for (Index cell = 0; cell < block_height * Breadth; ++cell) sums[cell / Breadth][cell % Breadth] = Lanes<T>{};
  for (Index k = 0, step = left.step, end = left.count * step; k != end; k += step, right += pitch) {
#pragma GCC unroll 24
    for (Index cell = 0; cell < block_height * Breadth; ++cell) {
      Add::to(sums[cell / Breadth][cell % Breadth], left.rows[cell / Breadth][k],
              load_lanes<T>(right + cell % Breadth * width<T>));
    }
  }
  const auto [data, rows, columns, to_pitch] =
      std::tuple(destination.data, destination.rows, destination.columns, destination.pitch);
#pragma GCC unroll 24
  for (Index cell = 0; cell < block_height * Breadth; ++cell) {
    const Index row = cell / Breadth;
    const Index column = cell % Breadth * width<T>;
    const Index count = cell % Breadth + 1 < Breadth ? width<T> : columns - column;
    if (row < rows) write_lanes(data + row * to_pitch + column, sums[row][cell % Breadth], count, adds);
  }
}

template <class T>
bool is_finite(const Dense<T>& matrix) {
  BitsOf<Lanes<T>> is_small = ~BitsOf<Lanes<T>>{};
  for (Index row = 0; row < matrix.rows; ++row) {
    const T* const values = matrix[row];
    for (Index i = 0; i < matrix.columns; i += width<T>)
      is_small &= magnitude(load_lanes<T>(values + i)) < std::numeric_limits<T>::infinity();
  }
  return all_set(is_small);
}

template <class T>
bool is_lower_triangular(const Dense<T>& matrix) {
  if (matrix.rows != matrix.columns || matrix.rows % block_height != 0) return false;
  constexpr Index run = std::min(block_height, width<T>);
  for (Index first = 0; first < matrix.rows; first += block_height) {
    auto is_zero = ~BitsOf<Lanes<T, run>>{};
    for (Index i = first + block_height; i < matrix.columns; i += run) {
      for (Index row = first; row < first + block_height; ++row) is_zero &= load_lanes<T, run>(matrix[row] + i) == 0;
    }
    if (!all_set(is_zero)) return false;
  }
  return matrix.rows > block_height;
}

// The rows of `right` are whole vectors.
template <class T, class Add = AddProduct>
void multiply_blocks(const Dense<T>& destination, const Dense<T>& left, const Dense<T>& right, bool transposes_left,
                     Write write) {
  // Zero times a NaN is a NaN in a kernel too, so then the zeros count.
  const bool skips_zeros =
      std::is_same_v<Add, AddProduct> && !transposes_left && is_lower_triangular(left) && is_finite(right);
  Lookahead& lookahead = Lookahead::of_this_thread();
  for (Index i = 0; i < destination.rows; i += block_height) {
    const Span down{i, std::min(block_height, destination.rows - i)};
    LeftRows<T> rows{.step = transposes_left ? left.pitch : 1, .count = skips_zeros ? down.end() : right.rows};
    for (Index r = 0; r < block_height; ++r)
      rows.rows[r] = left.data + std::min(i + r, down.end() - 1) * (transposes_left ? 1 : left.pitch);
    const Index end = std::min(destination.columns, write == Write::lower ? down.end() : destination.columns);
    Index j = 0;
    while (j < end) {
      const Index vectors = ceil_div(end - j, width<T>);
      const Index breadth = vectors == block_breadth + 1 ? 2 : std::min(vectors, block_breadth);
      const Span across{j, std::min(breadth * width<T>, destination.columns - j)};
      const auto block = breadth == 3   ? multiply_block<T, 3, Add>
                         : breadth == 2 ? multiply_block<T, 2, Add>
                                        : multiply_block<T, 1, Add>;
      lookahead.fetch(breadth * rows.count / 10);
      block(destination.part(down, across), rows, right.data + j, right.pitch, write == Write::add);
      j = across.end();
    }
    for (Index r = i; j < destination.columns && r < down.end(); ++r)
      std::fill(destination[r] + j, destination[r] + destination.columns, T{0});
  }
}

// Rows of `right` past the end repeat the last.
template <class T, Index Height>
void multiply_row_blocks(const Dense<T>& destination, const Dense<T>& left, const Dense<T>& right, Index first,
                         bool adds) {
  constexpr Index breadth = 4;
  Lookahead& lookahead = Lookahead::of_this_thread();
  const Index length = left.columns;
  // Enough to bring in, meanwhile, as many 16-bit values as `right` has, and then some.
  const Index lines = 2 + Height * breadth * length * 2 / (left.rows * cache_line);
  for (; first + Height <= left.rows; first += Height) {
    for (Index j = 0; j < right.rows; j += breadth) {
      lookahead.fetch(lines);
      const T* rows[Height + breadth];
      for (Index r = 0; r < Height + breadth; ++r)
        rows[r] = r < Height ? left[first + r] : right[std::min(j + r - Height, right.rows - 1)];
      Lanes<T> sums[Height * breadth];
#pragma GCC unroll 16
      for (Lanes<T>& sum : sums) sum = Lanes<T>{};
      for (Index k = 0; k < length; k += width<T>) {
#pragma GCC unroll 16
        for (Index cell = 0; cell < Height * breadth; ++cell)
          sums[cell] += load_lanes<T>(rows[cell / breadth] + k) * load_lanes<T>(rows[Height + cell % breadth] + k);
      }
      sum_each(sums);
      T cells[Height * breadth + width<T>];
#pragma GCC unroll 16
      for (Index cell = 0; cell < Height * breadth; cell += width<T>) store_lanes(cells + cell, sums[cell / width<T>]);
      for (Index r = 0; r < Height; ++r) {
        T* const to = destination[first + r] + j;
        if (j + breadth <= right.rows && !adds) {
          std::memcpy(to, cells + r * breadth, breadth * sizeof(T));
          continue;
        }
        for (Index c = 0; c < std::min(breadth, right.rows - j); ++c)
          to[c] = cells[r * breadth + c] + (adds ? to[c] : 0);
      }
    }
  }
  if constexpr (Height > 1) multiply_row_blocks<T, Height / 2>(destination, left, right, first, adds);
}

}  // namespace

template <class T>
void transpose(const Dense<T>& source, const Dense<T>& destination) {
  constexpr Index side = width<T>;
  constexpr int last = std::countr_zero(std::size_t{side});
  const Index whole_rows = source.rows / side * side;
  const Index whole_columns = source.columns / side * side;
  const auto [from, from_pitch, to, to_pitch] =
      std::tuple(source.data, source.pitch, destination.data, destination.pitch);
  for (Index i = 0; i < whole_rows; i += side) {
    for (Index j = 0; j < whole_columns; j += side) {
      // Each round rotates the bits of a cell's number by one.
      Lanes<T> rounds[last + 1][side];
#pragma GCC unroll 16
      for (Index r = 0; r < side; ++r) rounds[0][r] = load_lanes<T>(from + (i + r) * from_pitch + j);
#pragma GCC unroll 4
      for (int round = 1; round <= last; ++round) {
#pragma GCC unroll 8
        for (Index r = 0; r < side / 2; ++r) {
          rounds[round][r] = alternate<0>(rounds[round - 1][2 * r], rounds[round - 1][2 * r + 1]);
          rounds[round][r + side / 2] = alternate<1>(rounds[round - 1][2 * r], rounds[round - 1][2 * r + 1]);
        }
      }
#pragma GCC unroll 16
      for (Index r = 0; r < side; ++r) store_lanes(to + (j + r) * to_pitch + i, rounds[last][r]);
    }
  }
  for (Index i = 0; i < source.rows; ++i) {
    for (Index j = i < whole_rows ? whole_columns : 0; j < source.columns; ++j) destination[j][i] = source[i][j];
  }
}

template <class T>
void multiply_rows(const Dense<T>& destination, const Dense<T>& left, const Dense<T>& right, Write write) {
  if (left.rows > 0) multiply_row_blocks<T, vector_registers / 8>(destination, left, right, 0, write == Write::add);
}

template <class T>
void multiply(const Dense<T>& destination, const Dense<T>& left, const Dense<T>& right, Transpose which, Write write) {
  if (which == Transpose::right && left.rows <= 16 && left.columns % width<T> == 0)
    return multiply_rows(destination, left, right, write);
  if (which != Transpose::right && right.columns % width<T> == 0)
    return multiply_blocks(destination, left, right, which == Transpose::left, write);
  // An odd number of vectors in a row also spreads a column over the cache's sets.
  const Index inner = which == Transpose::right ? right.columns : right.rows;
  const Index padded = round_up(destination.columns, width<T>);
  const Dense<T> room = Dense<T>::allocate(inner, padded | width<T>);
  const Dense<T> factor = room.part(all, {0, padded});
  for (Index k = 0; padded > destination.columns && k < inner; ++k)
    store_lanes(factor[k] + padded - width<T>, Lanes<T>{});
  if (which == Transpose::right) {
    transpose(right, factor);
  } else {
    copy(right, factor);
  }
  multiply_blocks(destination, left, factor, which == Transpose::left, write);
}

bool can_multiply_pairs() {
#ifdef __AVX512F__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void multiply_pairs(const Dense<float>& destination, const Dense<float>& left, const Dense<float>& right, Write write) {
  multiply_blocks<float, AddPairOfProducts>(destination, left, right, false, write);
}

template void transpose(const Dense<float>&, const Dense<float>&);
template void transpose(const Dense<double>&, const Dense<double>&);
template void multiply_rows(const Dense<float>&, const Dense<float>&, const Dense<float>&, Write);
template void multiply_rows(const Dense<double>&, const Dense<double>&, const Dense<double>&, Write);
template void multiply(const Dense<float>&, const Dense<float>&, const Dense<float>&, Transpose, Write);
template void multiply(const Dense<double>&, const Dense<double>&, const Dense<double>&, Transpose, Write);

}  // namespace radiance::numerics
