// Allocating and rearranging tiles. Nothing here rounds.
#include <sys/mman.h>

#include <array>
#include <list>
#include <mutex>
#include <new>

#include "dense.hpp"
#include "loops.hpp"

namespace radiance {
namespace {

constexpr std::size_t huge_page = 2 << 20;

// Faults on small pages cost more than the arithmetic on them, and they stop the other threads too.
std::byte* in_huge_pages(std::size_t bytes, std::size_t huge_bytes) {
  void* const memory = ::operator new(bytes, std::align_val_t{huge_page});
  madvise(memory, huge_bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(memory);
}

// Tiles are made and dropped millions of times. Reusing the last one freed keeps them in cache.
class Pool {
 public:
  // A block starts with room for its reference counts.
  static constexpr std::size_t header = 64;

  std::byte* take(std::size_t size_class, std::size_t used_bytes) {
    if (size_class < free_.size() && !free_[size_class].empty()) {
      std::byte* const block = free_[size_class].back();
      free_[size_class].pop_back();
      large_bytes_ -= bytes_if_large(size_class);
      return block;
    }
    const std::size_t bytes = header + (sizeof(double) << size_class);
    if (size_class >= first_large) return in_huge_pages(bytes, used_bytes);
    // Clearing a huge page would be much of a small call's time, so the first blocks do without.
    if (rest_.data() == nullptr) rest_ = {in_huge_pages(huge_page / 2, 0), huge_page / 2};
    if (rest_.size() < bytes) rest_ = {in_huge_pages(4 * huge_page, 4 * huge_page), 4 * huge_page};
    return std::exchange(rest_, rest_.subspan(bytes)).data();
  }

  void give(std::size_t size_class, std::byte* block) {
    if (size_class >= free_.size() || large_bytes_ + bytes_if_large(size_class) > most_large_bytes)
      return ::operator delete(block, std::align_val_t{huge_page});
    large_bytes_ += bytes_if_large(size_class);
    free_[size_class].push_back(block);
  }

 private:
  // Large blocks cost page faults to get again, but each thread keeps only so much of them.
  static constexpr std::size_t first_large = 18;
  static constexpr std::size_t most_large_bytes = 80 << 20;
  static std::size_t bytes_if_large(std::size_t size_class) {
    return size_class < first_large ? 0 : sizeof(double) << size_class;
  }

  std::array<std::vector<std::byte*>, 23> free_;
  std::size_t large_bytes_ = 0;
  std::span<std::byte> rest_;  ///< Small blocks are cut from here, and never released.
};

// A thread's blocks may outlive it, so its pool goes to a later thread.
class Lease {
 public:
  Lease() {
    const std::lock_guard lock(mutex);
    if (idle().empty()) idle().emplace_back();
    own_.splice(own_.end(), idle(), idle().begin());
    pool_ = &own_.front();
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    const std::lock_guard lock(mutex);
    idle().splice(idle().end(), own_);
  }

  Pool* operator->() { return pool_; }

 private:
  // Never destroyed, since a thread may end after the program's statics.
  static std::list<Pool>& idle() {
    static auto* const pools = new std::list<Pool>;
    return *pools;
  }
  static inline std::mutex mutex;
  std::list<Pool> own_;
  Pool* pool_;
};

thread_local Lease pool;

// Gives a shared_ptr the header of its own block, and frees the block with it.
template <class T>
struct InHeader {
  using value_type = T;

  InHeader(std::byte* block, std::size_t size_class) : block(block), size_class(size_class) {}
  template <class Other>
  InHeader(const InHeader<Other>& other) : InHeader(other.block, other.size_class) {}

  T* allocate(std::size_t /*count*/) const {
    static_assert(sizeof(T) <= Pool::header);
    return reinterpret_cast<T*>(block);
  }
  void deallocate(T* /*header*/, std::size_t /*count*/) const { pool->give(size_class, block); }
  bool operator==(const InHeader&) const = default;

  std::byte* block;
  std::size_t size_class;
};

}  // namespace

const double* numerics::zeros(Index count) {
  alignas(64) static double few[1 << 14];
  if (count <= std::ssize(few)) return few;
  // Earlier runs stay alive, since a caller may still hold one.
  thread_local std::list<std::vector<double>> runs;
  if (runs.empty() || std::ssize(runs.back()) < count) runs.emplace_back(std::bit_ceil<std::size_t>(count));
  return runs.back().data();
}

Balls Balls::allocate(Index rows, Index columns, int arrays) {
  const Index pitch = round_up(rows * columns, 8);
  const std::size_t size_class = std::bit_width<std::size_t>(std::max<Index>(pitch * arrays, 8) - 1);
  std::byte* const header = pool->take(size_class, pitch * arrays * sizeof(double));
  auto* const block = reinterpret_cast<double*>(header + Pool::header);
  return {.rows = rows,
          .columns = columns,
          .mid = block,
          .radius = arrays > 1 ? block + pitch : nullptr,
          .plausible = arrays > 2 ? block + 2 * pitch : nullptr,
          .typical = arrays > 2 ? block + 3 * pitch : nullptr,
          .storage = {block, [](double*) {}, InHeader<double>(header, size_class)}};
}

Balls Balls::filled(Index rows, Index columns, double value) {
  Balls result = allocate(rows, columns, 1);
  std::fill_n(result.mid, result.size(), value);
  result.grain = value == 0 ? numerics::f32_max : 0;
  return result;
}

Balls Balls::scalar(double value) {
  return numerics::map(filled(1, 1, value), [](numerics::Ball ball) { return numerics::rounded_to_f32(ball); });
}

Balls Balls::slice(Span span) const {
  Balls view = *this;
  view.rows = span.count;
  for (double** array : {&view.mid, &view.radius, &view.plausible, &view.typical}) {
    if (*array != nullptr) *array += span.begin * columns;
  }
  return view;
}

Balls Balls::reshaped(Index new_rows, Index new_columns) const {
  Balls view = *this;
  view.rows = new_rows;
  view.columns = new_columns;
  return view;
}

Balls Balls::midpoints() const {
  Balls view = *this;
  view.radius = view.plausible = view.typical = nullptr;
  return view;
}

void paste(const Balls& source, const Balls& destination, Index row, Index column) {
  for (Index i = 0; i < source.rows; ++i) {
    const numerics::Row from = numerics::row_of(source, i);
    const Index to = (row + i) * destination.columns + column;
    std::copy_n(from.mid, source.columns, destination.mid + to);
    if (destination.radius != nullptr) std::copy_n(from.radius, source.columns, destination.radius + to);
  }
}

Balls stack(const Balls& top, const Balls& bottom) {
  const bool has_radius = top.radius != nullptr || bottom.radius != nullptr;
  Balls result = Balls::allocate(top.rows + bottom.rows, top.columns, has_radius ? 2 : 1);
  paste(top, result, 0, 0);
  paste(bottom, result, top.rows, 0);
  result.grain = std::min(top.grain, bottom.grain);
  result.subnormal_floor = std::max(top.subnormal_floor, bottom.subnormal_floor);
  return result;
}

namespace {

// A tile of the same kind as `balls`, each of whose arrays is written by move(from, to).
template <class Move>
Balls rearranged(const Balls& balls, Index rows, Index columns, Move move) {
  Balls result = Balls::allocate(rows, columns, balls.radius != nullptr ? 2 : 1);
  move(balls.mid, result.mid);
  if (balls.radius != nullptr) move(balls.radius, result.radius);
  result.grain = balls.grain;
  result.subnormal_floor = balls.subnormal_floor;
  return result;
}

}  // namespace

Balls block(const Balls& balls, Span rows, Span columns) {
  const Index height = rows.count < 0 ? balls.rows : rows.count;
  const Index width = columns.count < 0 ? balls.columns : columns.count;
  return rearranged(balls, height, width, [&](const double* from, double* to) {
    for (Index row = 0; row < height; ++row) {
      std::copy_n(from + (rows.begin + row) * balls.columns + columns.begin, width, to + row * width);
    }
  });
}

Balls transpose(const Balls& balls) {
  if (balls.rows == 1 || balls.columns == 1) return balls.reshaped(balls.columns, balls.rows);
  return rearranged(balls, balls.columns, balls.rows, [&](double* from, double* to) {
    numerics::transpose<double>({from, balls.rows, balls.columns, balls.columns},
                                {to, balls.columns, balls.rows, balls.rows});
  });
}

Balls with_columns(const Balls& balls, std::span<const Index> columns, double value) {
  Balls result = Balls::allocate(balls.rows, balls.columns, 1);
  std::copy_n(balls.mid, balls.size(), result.mid);
  for (Index row = 0; row < balls.rows; ++row) {
    for (const Index column : columns) result.mid[row * balls.columns + column] = value;
  }
  return result;
}

Balls lower_triangle(const Balls& balls, Index diagonal) {
  return rearranged(balls, balls.rows, balls.columns, [&](const double* from, double* to) {
    for (Index row = 0; row < balls.rows; ++row) {
      const Index kept = std::clamp<Index>(row + diagonal + 1, 0, balls.columns);
      std::fill_n(std::copy_n(from + row * balls.columns, kept, to + row * balls.columns), balls.columns - kept, 0.0);
    }
  });
}

}  // namespace radiance
