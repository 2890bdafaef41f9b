// A weight of 16 bits that meets only a few rows, or a quantised one. Decoding it whole would cost more than the
// product, so it is decoded a piece at a time, which is used while it is in the first-level cache.
#pragma once

#include "../lookahead.hpp"
#include "../scaled_load.hpp"
#include "runs.hpp"

namespace radiance::numerics {

// Over a row of the left factor or a column of the right one, each along the inner axis.
struct LineSums {
  double squares = 0;
  double radius_squares = 0;
  double variance = 0;
  double weighted_variance = 0;  ///< Of a row: each term weighs as much as the right factor's row that it meets.
};

template <class T>
class StreamedRows {
 public:
  static constexpr Index most_left_rows = 384;

  /// A kernel may round the values to `narrowed`.
  explicit StreamedRows(ScaledTile tile, std::optional<Format> narrowed = {})
      : tile_(std::move(tile)), narrowed_(narrowed) {
    // A prefetch is dropped where a file's page is not yet mapped. A fault maps 64 KiB.
    const Tile& codes = tile_.codes;
    for (Index row = 0; row < codes.rows; row += 1 + (32 << 10) / std::max<Index>(codes.row_stride, 1)) [[maybe_unused]]
      const std::byte touched = *static_cast<const volatile std::byte*>(codes.address(row, 0));
  }
  StreamedRows(const StreamedRows&) = delete;
  StreamedRows& operator=(const StreamedRows&) = delete;

  bool is_fit() const { return loader_.is_fit() && loader_.columns() % width<float> == 0; }

  /// result = left * transpose(rows). Gives the sums over each row.
  std::vector<LineSums> multiply(const Dense<T>& result, const Dense<T>& left) const {
    std::vector<LineSums> lines(tile_.codes.rows);
    // Many rows are turned to lie across the vectors, and so is their result. An odd number of vectors in a row spreads
    // a column over the cache's sets.
    const bool has_many = left.rows > few_left_rows;
    const Index padded = round_up(left.rows, width<T>);
    const Dense<T> turned = Dense<T>::zeros(has_many ? std::min(piece_columns, left.columns) : 0, padded | width<T>);
    const Dense<T> sums = Dense<T>::allocate(has_many ? result.columns : 0, padded | width<T>);
    const Dense<T> pairs = has_many ? in_pairs(left) : Dense<T>();
    const auto add_many = [&](const Dense<T>& piece, Span rows, Span columns, Write write) {
      const Span inner = pairs.rows > 0 ? Span{columns.begin / 2, columns.count / 2} : columns;
      if (rows.begin == 0) transpose((pairs.rows > 0 ? pairs : left).part(all, inner), turned);
      const Dense<T> to = sums.part(rows, {0, padded});
      const Dense<T> right = turned.part({0, inner.count}, {0, padded});
      if constexpr (std::is_same_v<T, float>) {
        if (pairs.rows > 0) return multiply_pairs(to, own_pairs().part(rows, inner), right, write);
      }
      numerics::multiply(to, piece, right, Transpose::neither, write);
    };
    for_each_piece(has_many, [&](const Dense<T>& piece, Span rows, Span columns) {
      const Write write = columns.begin == 0 ? Write::replace : Write::add;
      if (has_many) add_many(piece, rows, columns, write);
      if (!has_many) multiply_rows(result.part(all, rows), left.part(all, columns), piece, write);
      const auto squares = sums_of_rows(piece, [](Lanes<T> values) { return values * values; });
      for (Index row = 0; row < rows.count; ++row) {
        double sum = squares[row];
        // Squares can leave the range of f32.
        if (!(sum > 0x1p-100 && sum < infinity)) {
          sum = 0;
          for (Index i = 0; i < columns.count; ++i) sum += square(double{piece[row][i]});
        }
        lines[rows.begin + row].squares += sum;
      }
      if constexpr (std::is_same_v<T, float>) {
        if (narrowed_) add_roundings(piece, &lines[rows.begin]);
      }
    });
    if (has_many) transpose(sums.part(all, {0, left.rows}), result);
    return lines;
  }

  /// Only roughly, since they weigh an estimate.
  std::vector<double> column_squares() const {
    std::vector<T> sums(loader_.columns());
    for_each_piece(false, [&](const Dense<T>& piece, Span rows, Span columns) {
      for (Index row = 0; row < rows.count; ++row) {
        Lookahead::of_this_thread().fetch(1 + 2 * columns.count / cache_line);
        for (Index i = 0; i < columns.count; ++i) sums[columns.begin + i] += piece[row][i] * piece[row][i];
      }
    });
    return {sums.begin(), sums.end()};
  }

 private:
  static constexpr Index few_left_rows = 48;
  static constexpr Index piece_rows = 8;
  static constexpr Index piece_columns = 2048 / sizeof(T);

  Dense<float> own_pairs() const {
    const Tile& codes = tile_.codes;
    return {reinterpret_cast<float*>(const_cast<std::byte*>(codes.address(0, 0))), codes.rows, codes.columns / 2,
            codes.row_stride / 4};
  }

  // Two values in each cell, which halves the work. Nothing unless both factors are bf16.
  Dense<T> in_pairs(const Dense<T>& left) const {
    const Tile& codes = tile_.codes;
    const bool is_aligned = (reinterpret_cast<std::intptr_t>(codes.address(0, 0)) | codes.row_stride) % 4 == 0;
    if (!std::is_same_v<T, float> || codes.format != Format::bf16 || !is_aligned || !can_multiply_pairs()) return {};
    using Words = Lanes<std::uint32_t>;
    Dense<T> pairs = Dense<T>::allocate(left.rows, left.columns / 2);
    for (Index row = 0; row < left.rows; ++row) {
      Words all_bits{};
      for (Index i = 0; i < left.columns; i += width<float>) {
        const Words bits = load_lanes<std::uint32_t>(left[row] + i);
        all_bits |= bits;
        store_lanes(pairs[row] + i / 2, __builtin_convertvector(bits >> 16, Lanes<std::uint16_t, width<float>>));
      }
      if (!all_set(all_bits << 16 == 0)) return {};
    }
    return pairs;
  }

  template <class Term>
  static std::array<T, piece_rows> sums_of_rows(const Dense<T>& piece, Term term) {
    Lanes<T> sums[piece_rows] = {};
    for (Index i = 0; i < piece.columns; i += width<T>) {
#pragma GCC unroll 8
      for (Index row = 0; row < piece_rows; ++row)
        sums[row] += term(load_lanes<T>(piece[std::min(row, piece.rows - 1)] + i));
    }
    sum_each(sums);
    std::array<T, piece_rows> result;
    std::memcpy(result.data(), sums, sizeof result);
    return result;
  }

  // As `maybe_rounded_in_place`, for a format that has no end. That leaves out only errors, and so does the 1% that
  // covers these sums' own. A radius is at least as large as the root of a variance.
  void add_roundings(const Dense<float>& piece, LineSums* lines) const {
    using Floats = Lanes<float>;
    const float precision = std::ldexp(1.0F, -info(*narrowed_).mantissa_bits);
    const auto variances = sums_of_rows(piece, [=](Floats values) {
      const Floats step = std::bit_cast<Floats>(std::bit_cast<BitsOf<Floats>>(values) & 0x7F800000) * precision;
      const Floats shift = step * 0x1.8p23F;
      const Floats lost = ((values + shift) - shift) - values;
      const Floats most = step * step * (1.0F / 12);
      return lost * lost < most ? lost * lost : most;
    });
    for (Index row = 0; row < piece.rows; ++row)
      lines[row].radius_squares = lines[row].variance += 0.99 * variances[row];
  }

  // With `goes_down`, all rows take a range of columns before any takes the next.
  template <class Visit>
  void for_each_piece(bool goes_down, const Visit& visit) const {
    const Dense<float> decoded = Dense<float>::allocate(piece_rows, piece_columns);
    const Dense<T> converted = Dense<T>::allocate(piece_rows, piece_columns);
    const auto [height, length] = std::pair(tile_.codes.rows, loader_.columns());
    const auto rows_from = [total = height](Index first) { return Span{first, std::min(piece_rows, total - first)}; };
    for (Span band{0, 0}; (band.begin = band.end()) < length;) {
      band.count = std::min(goes_down ? piece_columns : length, length - band.begin);
      for (Index row = 0; row < height; row += piece_rows) {
        const Span rows = rows_from(row);
        if (rows.end() < height) load_soon(loader_.codes(rows_from(rows.end()), band));
        for (Index column = band.begin; column < band.end(); column += piece_columns) {
          const Span columns{column, std::min(piece_columns, length - column)};
          const Dense<float> values = decoded.part({0, rows.count}, {0, columns.count});
          loader_.load(rows, columns, values);
          if constexpr (std::is_same_v<T, float>) {
            visit(values, rows, columns);
          } else {
            copy(values, converted);
            visit(converted.part({0, rows.count}, {0, columns.count}), rows, columns);
          }
        }
      }
    }
  }

  ScaledTile tile_;
  ScaledLoader loader_{tile_};
  std::optional<Format> narrowed_;
};

}  // namespace radiance::numerics
