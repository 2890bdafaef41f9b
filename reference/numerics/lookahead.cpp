#include "lookahead.hpp"

#include "radiance/reference/balls.hpp"

namespace radiance {
namespace numerics {

Lookahead& Lookahead::of_this_thread() {
  thread_local Lookahead lookahead;
  return lookahead;
}

void Lookahead::add(const Tile& tile) {
  if (tile.column_stride != info(tile.format).bytes || tile.rows * tile.columns == 0) return;
  if (end_ - first_ == queue_.size()) ++first_;
  const auto start = reinterpret_cast<std::uintptr_t>(tile.data);
  const Index bytes = tile.columns * tile.column_stride;
  const Index joined = tile.row_stride == bytes ? tile.rows : 1;
  queue_[end_++ % queue_.size()] = {start, start & -cache_line, bytes * joined, tile.row_stride, tile.rows / joined};
}

}  // namespace numerics

void load_soon(const Tile& tile) { numerics::Lookahead::of_this_thread().add(tile); }

}  // namespace radiance
