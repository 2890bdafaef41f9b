// Finds the largest of a row's keys, with ties to the lowest position.
#pragma once

#include "../gdn/gates.hpp"
#include "../kernels.hpp"
#include "../team.hpp"

namespace radiance::kernels {

struct Choice {
  float key;
  int position;

  RADIANCE_DEVICE bool beats(const Choice& other) const {
    return key > other.key || (key == other.key && position < other.position);
  }
};

/// The best of `count` keys that `after` beats. No key may be NaN, and positions must be below 2^24.
template <class Key>
RADIANCE_DEVICE Choice next_best(const Teams& teams, Teams::Shared& shared, int count, const Key& key,
                                 Choice after = {HUGE_VALF, -1}) {
  Choice best{-HUGE_VALF, 1 << 24};
  for (int i = teams.lane(); i < count; i += teams.lanes) {
    const Choice own{key(i), i};
    if (after.beats(own) && own.beats(best)) best = own;
  }
  const float top = teams.reduce(shared, best.key, Largest());
  const float negated =
      teams.reduce(shared, best.key == top ? -static_cast<float>(best.position) : -HUGE_VALF, Largest());
  return {top, static_cast<int>(-negated)};
}

RADIANCE_DEVICE void store_index(const gpu::View& view, int value, int row, int column = 0) {
  if (view.format == Format::i64) {
    *view.at<std::int64_t>(row, column) = value;
  } else {
    *view.at<std::int32_t>(row, column) = value;
  }
}

}  // namespace radiance::kernels
