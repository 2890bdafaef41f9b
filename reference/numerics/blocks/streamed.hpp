// A 16-bit weight that meets only a few rows. Decoding it whole would cost more than the product, so it is decoded a
// piece at a time, which is used while it is in the first-level cache.
#pragma once

#include "../load.hpp"
#include "../lookahead.hpp"
#include "runs.hpp"

namespace radiance::numerics {

template <class T>
class StreamedRows {
 public:
  static constexpr Index most_left_rows = 64;

  /// The rows of `tile` are whole vectors.
  explicit StreamedRows(const Tile& tile) : tile_(tile) {
    // A prefetch is dropped where a file's page is not yet mapped. A fault maps 64 KiB.
    for (Index row = 0; row < tile.rows; row += std::max<Index>((32 << 10) / std::max<Index>(tile.row_stride, 1), 1))
      [[maybe_unused]] const std::byte touched = *static_cast<const volatile std::byte*>(tile.address(row, 0));
  }

  /// result = left * transpose(rows). Gives the sum of each row's squares.
  std::vector<double> multiply(const Dense<T>& result, const Dense<T>& left) const {
    std::vector<double> squares(tile_.rows);
    for_each_piece([&](const Dense<T>& piece, Span rows, Span columns) {
      multiply_rows(result.part(all, rows), left.part(all, columns), piece,
                    columns.begin == 0 ? Write::replace : Write::add);
      Lanes<T> sums[piece_rows] = {};
      for (Index i = 0; i < columns.count; i += width<T>) {
#pragma GCC unroll 8
        for (Index row = 0; row < piece_rows; ++row) {
          const Lanes<T> values = load_lanes<T>(piece[std::min(row, rows.count - 1)] + i);
          sums[row] += values * values;
        }
      }
      sum_each(sums);
      for (Index row = 0; row < rows.count; ++row) {
        double sum = sums[row / width<T>][row % width<T>];
        // Squares can leave the range of f32.
        if (!(sum > 0x1p-100 && sum < infinity)) {
          sum = 0;
          for (Index i = 0; i < columns.count; ++i) sum += square(double{piece[row][i]});
        }
        squares[rows.begin + row] += sum;
      }
    });
    return squares;
  }

  /// Only roughly, since they weigh an estimate.
  std::vector<double> column_squares() const {
    std::vector<T> sums(tile_.columns);
    for_each_piece([&](const Dense<T>& piece, Span rows, Span columns) {
      for (Index row = 0; row < rows.count; ++row) {
        Lookahead::of_this_thread().fetch(1 + 2 * columns.count / cache_line);
        for (Index i = 0; i < columns.count; ++i) sums[columns.begin + i] += piece[row][i] * piece[row][i];
      }
    });
    return {sums.begin(), sums.end()};
  }

 private:
  static constexpr Index piece_rows = 8;
  static constexpr Index piece_columns = 2048 / sizeof(T);

  template <class Visit>
  void for_each_piece(const Visit& visit) const {
    const Dense<float> decoded = Dense<float>::allocate(piece_rows, piece_columns);
    const Dense<T> converted = Dense<T>::allocate(piece_rows, piece_columns);
    const auto rows_from = [&](Index first) { return Span{first, std::min(piece_rows, tile_.rows - first)}; };
    for (Index row = 0; row < tile_.rows; row += piece_rows) {
      const Span rows = rows_from(row);
      if (rows.end() < tile_.rows) load_soon(part(tile_, rows_from(rows.end()), {0, tile_.columns}));
      for (Index column = 0; column < tile_.columns; column += piece_columns) {
        const Span columns{column, std::min(piece_columns, tile_.columns - column)};
        const Dense<float> values = decoded.part({0, rows.count}, {0, columns.count});
        load_f32(part(tile_, rows, columns), values);
        if constexpr (std::is_same_v<T, float>) {
          visit(values, rows, columns);
        } else {
          copy(values, converted);
          visit(converted.part({0, rows.count}, {0, columns.count}), rows, columns);
        }
      }
    }
  }

  Tile tile_;
};

}  // namespace radiance::numerics
