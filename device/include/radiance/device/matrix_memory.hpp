// Moves tiles between operands, shared memory and registers. Everything outside an operand reads as zero and is never
// touched. Aligned operands move 16 bytes at a time, and any others an element at a time.
#pragma once

#include "radiance/device/matrix.hpp"

namespace radiance::gpu::matrix {

/// Copies 16 aligned bytes from global to shared memory, or zeros if not `present`. On CUDA it lands later. A copy that
/// is not `wanted` does nothing, and costs less than a branch around it.
RADIANCE_DEVICE void start_copy(void* destination, const void* source, bool present = true, bool wanted = true) {
#ifdef RADIANCE_CUDA
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(
                   shared_address(destination)),
               "l"(source), "r"(present ? 16 : 0), "r"(int{wanted})
               : "memory");
#else
  using Words = std::uint32_t __attribute__((vector_size(16)));
  if (wanted) *static_cast<Words*>(destination) = present ? *static_cast<const Words*>(source) : Words{};
#endif
}

/// The same for one number.
RADIANCE_DEVICE void start_copy(float& destination, const float& source) {
#ifdef RADIANCE_CUDA
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&destination)), "l"(&source) : "memory");
#else
  destination = source;
#endif
}

/// Closes the group of copies that this thread has started.
RADIANCE_DEVICE void close_copies() {
#ifdef RADIANCE_CUDA
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits for all but the last `Pending` closed groups of this thread's copies.
template <int Pending>
RADIANCE_DEVICE void await_own_copies() {
#ifdef RADIANCE_CUDA
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

/// Waits for the whole block and all its copies.
RADIANCE_DEVICE void await_copies() {
  close_copies();
  await_own_copies<0>();
  sync_block();
}

/// Up to `count` elements, `step` apart, and zeros after them.
template <class T>
RADIANCE_DEVICE Fragment<T> gather_run(const T* first, Index step, Index count) {
  Fragment<T> run{};
  RADIANCE_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (i < count) run.words[i / 2] |= std::uint32_t{first[i * step].bits} << i % 2 * 16;
  }
  return run;
}

/// A matrix in memory, from some corner to its end.
template <class T>
struct Window {
  T* corner;
  Index pitch;
  Index step;
  int rows;
  int columns;
  bool whole_runs;

  RADIANCE_DEVICE T* at(int row, int column) const { return corner + row * pitch + column * step; }
  RADIANCE_DEVICE bool holds(int row, int column) const { return row < rows && column < columns; }
  /// `column` is a multiple of 8.
  RADIANCE_DEVICE Window from(int row, int column) const {
    return {at(row, column), pitch, step, rows - row, columns - column, whole_runs};
  }
  /// At most this many rows and columns. `most_columns` is a multiple of 8 if the window is to be fetched.
  RADIANCE_DEVICE Window first(int most_rows, int most_columns) const {
    return {corner, pitch, step, smaller(rows, most_rows), smaller(columns, most_columns), whole_runs};
  }

  /// The same window. If the host has found that it has whole runs, the compiler drops the code for any other.
  template <bool HasWholeRuns>
  RADIANCE_DEVICE Window known() const {
    return HasWholeRuns ? Window{corner, pitch, 1, rows, columns, true} : *this;
  }

  /// Asks the cache for the first `lines` lines of each row, a line to each thread of the block.
  RADIANCE_DEVICE void prefetch_rows(int lines) const {
    const int row = thread_index() / lines;
    const int column = thread_index() % lines * (128 / static_cast<int>(sizeof(T)));
    if (holds(row, column)) prefetch(at(row, column));
  }

  /// The tile at the corner.
  RADIANCE_DEVICE Accumulator read() const {
    Accumulator tile;
    if (whole_runs) {
      RADIANCE_UNROLL
      for (int i = 0; i < lane_elements; i += 2) {
        Pair<T> pair{};
        if (holds(row_of(i), column_of(i)))
          pair = *reinterpret_cast<const Pair<T>*>(corner + row_of(i) * pitch + column_of(i));
        tile.values[i] = widen(pair[0]);
        tile.values[i + 1] = widen(pair[1]);
      }
    } else {
      for_each_cell(tile, [](const T* cell, float& value) { value = widen(*cell); });
    }
    return tile;
  }

  /// Rounds a tile to T and writes it at the corner.
  RADIANCE_DEVICE void write(Accumulator tile) const {
    if (whole_runs) return write_runs(tile);
    for_each_cell(tile, [](T* cell, float value) { *cell = narrow<T>(value); });
  }

  /// The same for a row of tiles.
  template <int Count>
  RADIANCE_DEVICE void write(const Accumulator (&tiles)[Count]) const {
    if (whole_runs) {
      RADIANCE_UNROLL
      for (int i = 0; i < Count; ++i)
        Window{corner + side * i, pitch, 1, rows, columns - side * i, true}.write(tiles[i]);
    } else {
      RADIANCE_UNROLL
      for (int i = 0; i < Count; ++i) from(0, side * i).write(tiles[i]);
    }
  }

 private:
  template <class Word>
  using Pair = Vector<Word, 2>;

  // A true loop, so that this rare path costs little code and few registers. Registers cannot be indexed, so they
  // rotate.
  template <class Visit>
  RADIANCE_DEVICE void for_each_cell(Accumulator& tile, Visit visit) const {
    RADIANCE_NO_UNROLL
    for (int i = 0; i < lane_elements; ++i) {
      float value = tile.values[0];
      if (holds(row_of(i), column_of(i))) visit(at(row_of(i), column_of(i)), value);
      RADIANCE_UNROLL
      for (int j = 1; j < lane_elements; ++j) tile.values[j - 1] = tile.values[j];
      tile.values[lane_elements - 1] = value;
    }
  }

  template <class Piece>
  RADIANCE_DEVICE void put(int row, int column, const Piece& piece) const {
    if (holds(row, column)) *reinterpret_cast<Piece*>(corner + row * pitch + column) = piece;
  }

  RADIANCE_DEVICE void write_runs(const Accumulator& tile) const {
    if constexpr (std::is_same_v<T, float>) {
      RADIANCE_UNROLL
      for (int i = 0; i < lane_elements; i += 2)
        put(row_of(i), column_of(i), Pair<float>{tile.values[i], tile.values[i + 1]});
    } else {
      const Fragment<T> fragment = narrowed<T>(tile);
#ifdef RADIANCE_CUDA
      // Neighbours trade halves, so that each store fills whole sectors of 32 bytes.
      const bool odd = lane() & 1;
      RADIANCE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const std::uint32_t traded = shuffle_xor(odd ? fragment.words[i] : fragment.words[i + 2], 1);
        put(row_of(2 * i), (lane() & 2) * 2 + odd * 8,
            Pair<std::uint32_t>{odd ? traded : fragment.words[i], odd ? fragment.words[i + 2] : traded});
      }
#else
      put(row_of(0), column_of(0), fragment);
#endif
    }
  }
};

/// An operand that holds matrices per head: [rows, heads, columns] or [items, heads, rows, columns]. It may be absent.
template <class T>
struct Matrices {
  T* data = nullptr;
  Index outer_stride = 0;
  Index head_stride = 0;
  Index pitch = 0;
  Index step = 0;
  int rows = 0;
  int columns = 0;
  bool whole_runs = false;

  Matrices() = default;
  explicit Matrices(const Tensor* tensor) {
    if (tensor == nullptr) return;
    const Index row_axis = tensor->rank() == 3 ? 0 : 2;
    data = reinterpret_cast<T*>(tensor->data);
    outer_stride = tensor->strides[0];
    head_stride = tensor->strides[1];
    pitch = tensor->strides[row_axis];
    step = tensor->strides.back();
    rows = static_cast<int>(tensor->shape[row_axis]);
    columns = static_cast<int>(tensor->shape.back());
    whole_runs = holds_packs(tensor, format_of<T>, lane_elements);
  }
  explicit Matrices(const Tensor& tensor) : Matrices(&tensor) {}

  RADIANCE_DEVICE Window<T> window(Index first_row, int head, int count) const {
    return {data + first_row * outer_stride + head * head_stride, pitch, step, count, columns, whole_runs};
  }
  RADIANCE_DEVICE Window<T> item(Index index, int head) const { return window(index, head, rows); }
};

/// A matrix in shared memory. The runs of each row are permuted, which spreads a tile over all the banks. Padding would
/// too, but CUDA's copies then read half as much again.
template <class T, int Rows, int Columns>
class alignas(128) Panel {
 public:
  /// Tiles are counted in steps of 16.
  RADIANCE_DEVICE Fragment<T> tile(Factor use, int down, int across) const {
    return load<T, false>(use, [&](int row, int column) { return cells_ + offset(down, across, row, column); });
  }
  RADIANCE_DEVICE Fragment<T> transposed_tile(Factor use, int down, int across) const {
    return load<T, true>(use, [&](int row, int column) { return cells_ + offset(down, across, row, column); });
  }
  RADIANCE_DEVICE void put(int down, int across, const Accumulator& tile) {
    const Fragment<T> fragment = narrowed<T>(tile);
    RADIANCE_UNROLL
    for (int i = 0; i < 4; ++i)
      *reinterpret_cast<std::uint32_t*>(cells_ + offset(down, across, row_of(2 * i), column_of(2 * i))) =
          fragment.words[i];
  }

  /// Starts to fill the panel. An aligned group of `Threads` threads shares the work.
  template <int Threads>
  RADIANCE_DEVICE void fetch(const Window<T>& source) {
    fetch_share<Threads>(share_of<Threads>(source));
  }

  /// The source from this thread's first run on. A loop that moves this along spares each fetch most of its arithmetic.
  template <int Threads>
  static RADIANCE_DEVICE Window<T> share_of(const Window<T>& source) {
    return source.from(first_row<Threads>(), first_column());
  }

  /// Rows that the source lacks can be left as they are where only their own results would suffer. The source must then
  /// have no more rows than the panel.
  template <int Threads, bool ClearsMissingRows = true>
  RADIANCE_DEVICE void fetch_share(const Window<T>& share) {
    constexpr int rows_at_once = Threads / runs;
    static_assert(Threads % runs == 0 && (Rows % rows_at_once == 0 || !ClearsMissingRows));
    const int rows = share.columns > 0 ? share.rows : 0;
    const T* run = share.corner;
    const auto target = [&](int row) {
      return cells_ + (row & ~7) * Columns + offset(0, 0, first_row<Threads>() + (row & 7), first_column());
    };
    if (share.whole_runs) {
      RADIANCE_UNROLL
      for (int row = 0; row < Rows; row += rows_at_once, run += rows_at_once * share.pitch)
        start_copy(target(row), run, ClearsMissingRows ? row < rows : share.columns > 0,
                   ClearsMissingRows || row < share.rows);
      return;
    }
    RADIANCE_NO_UNROLL
    for (int row = 0; row < (ClearsMissingRows ? Rows : share.rows);
         row += rows_at_once, run += rows_at_once * share.pitch)
      *reinterpret_cast<Fragment<T>*>(target(row)) = gather_run(run, share.step, row < rows ? share.columns : 0);
  }

 private:
  static constexpr int line = Columns < 64 ? Columns : 64;  // Runs move within this many columns.
  static constexpr int runs = Columns / 8;

  template <int Threads>
  static RADIANCE_DEVICE int first_row() {
    return static_cast<int>(static_cast<unsigned>(thread_index()) % Threads / runs);
  }
  static RADIANCE_DEVICE int first_column() {
    return static_cast<int>(static_cast<unsigned>(thread_index()) % runs * 8);
  }

  static RADIANCE_DEVICE int offset(int down, int across, int row, int column) {
    const int moves = ((row & 7) * line / 64 * 8) ^ (side * across & (line - 1));
    return row * Columns + (column ^ moves) + (side * across & -line) + side * down * Columns;
  }

  T cells_[Rows * Columns];
};

/// A tile in memory as its team holds it, for another team to take up.
template <class T, Factor Use>
struct Parked {
  Fragment<T> lanes[team_lanes];

  RADIANCE_DEVICE void put(const Accumulator& tile) { lanes[lane()] = reordered(Use, narrowed<T>(tile)); }
  RADIANCE_DEVICE Fragment<T> get() const { return reordered(Use, lanes[lane()]); }
};

/// Calls `function(Bf16{})` or `function(F16{})`. Declines unless all the operands share one of those formats.
template <class Function>
void with_matrix_type(const Launch& call, std::initializer_list<std::string_view> operands, Function function) {
  const Format format = call[*operands.begin()].format;
  for (const std::string_view name : operands) {
    if (call[name].format != format || (format != Format::bf16 && format != Format::f16))
      throw Decline("the matrix units need operands that are all bf16 or all f16, which " + std::string(name) +
                    " breaks");
  }
  if (format == Format::bf16) return function(Bf16{});
  function(F16{});
}

}  // namespace radiance::gpu::matrix
