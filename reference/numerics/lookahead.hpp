// A tile's rows are short and far apart, which defeats the processor's own prefetching, and asking for a whole tile at
// once only moves the wait. So each thread keeps a list of tiles that it will soon load, and its long loops ask for a
// few lines at a time.
#pragma once

#include <array>

#include "radiance/core/region.hpp"

namespace radiance::numerics {

inline constexpr Index cache_line = 64;

class Lookahead {
 public:
  static Lookahead& of_this_thread();

  /// The oldest tile gives way if there are too many.
  void add(const Tile& tile);

  void fetch(Index lines) {
    while (lines > 0 && first_ != end_) {
      Rows& rows = queue_[first_ % queue_.size()];
      const std::uintptr_t stop = std::min<std::uintptr_t>(rows.start + rows.bytes, rows.next + lines * cache_line);
      std::uintptr_t next = rows.next;
      for (; next < stop; next += cache_line, --lines) __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
      rows.next = next;
      if (next < rows.start + rows.bytes) return;
      rows.start += rows.stride;
      rows.next = rows.start & -cache_line;
      if (--rows.count == 0) ++first_;
    }
  }

 private:
  // Addresses are numbers, since the tile may be gone by its turn. Fetching it then does no harm.
  struct Rows {
    std::uintptr_t start;
    std::uintptr_t next;
    Index bytes;
    Index stride;
    Index count;
  };

  std::array<Rows, 8> queue_;
  std::size_t first_;
  std::size_t end_;
};

}  // namespace radiance::numerics
