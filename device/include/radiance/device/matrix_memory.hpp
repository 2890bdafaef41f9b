// Moves tiles between operands, shared memory and registers. Everything outside an operand reads as zero and is never
// touched. Aligned operands move 16 bytes at a time, and any others an element at a time.
#pragma once

#include "radiance/device/matrix.hpp"

namespace radiance::gpu::matrix {

/// Copies 16 aligned bytes from global to shared memory, or zeros if not `present`. On CUDA it lands later.
RADIANCE_DEVICE void start_copy(void* destination, const void* source, bool present = true) {
#ifdef RADIANCE_CUDA
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(destination)), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
#else
  using Bytes = Fragment<std::byte>;
  Bytes bytes{};
  if (present) bytes = *static_cast<const Bytes*>(source);
  *static_cast<Bytes*>(destination) = bytes;
#endif
}

/// Closes the group of copies that this thread has started.
RADIANCE_DEVICE void close_copies() {
#ifdef RADIANCE_CUDA
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits for the whole block, and for all but the last `Pending` closed groups of its copies.
template <int Pending>
RADIANCE_DEVICE void await_groups() {
#ifdef RADIANCE_CUDA
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
  sync_block();
}

RADIANCE_DEVICE void await_copies() {
  close_copies();
  await_groups<0>();
}

/// Whether every row of a tensor is made of aligned runs of 8 elements.
inline bool has_whole_runs(const Tensor& tensor) {
  bool whole = reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0 && tensor.strides.back() == 1 &&
               tensor.shape.back() % 8 == 0;
  for (Index axis = 0; axis + 1 < tensor.rank(); ++axis)
    whole &= tensor.shape[axis] == 1 || tensor.strides[axis] % 8 == 0;
  return whole;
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

  /// The tile at the corner.
  RADIANCE_DEVICE Accumulator read() const {
    Accumulator tile;
    if (whole_runs) {
      RADIANCE_UNROLL
      for (int i = 0; i < lane_elements; i += 2) {
        Pair<T> pair{};
        if (holds(row_of(i), column_of(i)))
          pair = *reinterpret_cast<const Pair<T>*>(corner + row_of(i) * pitch + column_of(i));
        tile.values[i] = widen(pair.first);
        tile.values[i + 1] = widen(pair.second);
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

 private:
  template <class Word>
  struct alignas(2 * sizeof(Word)) Pair {
    Word first, second;
  };

  // A true loop, so that this rare path costs little code and few registers. Registers cannot be indexed, so they
  // rotate.
  template <class Visit>
  RADIANCE_DEVICE void for_each_cell(Accumulator& tile, Visit visit) const {
    _Pragma("unroll 1") for (int i = 0; i < lane_elements; ++i) {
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
    whole_runs = has_whole_runs(*tensor);
  }
  explicit Matrices(const Tensor& tensor) : Matrices(&tensor) {}

  RADIANCE_DEVICE Window<T> window(Index first_row, int head, int count) const {
    return {data + first_row * outer_stride + head * head_stride, pitch, step, count, columns, whole_runs};
  }
  RADIANCE_DEVICE Window<T> item(Index index, int head) const { return window(index, head, rows); }
};

/// A matrix in shared memory. Rows are padded by one run, which spreads each tile over all the banks.
template <class T, int Rows, int Columns>
struct alignas(16) Panel {
  static constexpr int pitch = Columns + 8;

  T cells[Rows][pitch];

  /// Tiles are counted in steps of 16.
  RADIANCE_DEVICE Fragment<T> tile(int down, int across) const {
    return load(&cells[side * down][side * across], pitch);
  }
  RADIANCE_DEVICE Fragment<T> transposed_tile(int down, int across) const {
    return load_transposed(&cells[side * down][side * across], pitch);
  }
  RADIANCE_DEVICE Window<T> window() { return {&cells[0][0], pitch, 1, Rows, Columns, true}; }

  /// Starts to fill the panel. An aligned group of `Threads` threads shares the work.
  template <int Threads>
  RADIANCE_DEVICE void fetch(const Window<T>& source) {
    constexpr int runs = Columns / 8;
    constexpr int rows_at_once = Threads / runs;
    static_assert(Threads % runs == 0);
    const unsigned thread = static_cast<unsigned>(thread_index()) % Threads;
    const int first_row = static_cast<int>(thread / runs);
    const int column = static_cast<int>(thread % runs * 8);
    const T* run = source.at(first_row, column);
    if (source.whole_runs) {
      RADIANCE_UNROLL
      for (int down = 0; down < Rows; down += rows_at_once, run += rows_at_once * source.pitch) {
        const int row = first_row + down;
        if (Rows % rows_at_once == 0 || row < Rows) start_copy(&cells[row][column], run, source.holds(row, column));
      }
      return;
    }
    _Pragma("unroll 1") for (int row = first_row; row < Rows; row += rows_at_once, run += rows_at_once * source.pitch) {
      *reinterpret_cast<Fragment<T>*>(&cells[row][column]) =
          gather_run(run, source.step, row < source.rows ? source.columns - column : 0);
    }
  }
};

/// A tile in memory as its team holds it, for another team to take up.
template <class T>
struct Parked {
  Fragment<T> lanes[team_lanes];

  RADIANCE_DEVICE void put(const Accumulator& tile) { lanes[lane()] = narrowed<T>(tile); }
  RADIANCE_DEVICE Fragment<T> get() const { return lanes[lane()]; }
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
