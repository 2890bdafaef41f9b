#include "radiance/reference/ranks.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "dense.hpp"

namespace radiance {
namespace {

// A float's magnitude, with its sign, is ordered as an integer. A NaN comes out above infinity.
template <class Bits>
class Ranks {
 public:
  explicit Ranks(const Tile& row)
      : infinity(static_cast<Bits>(((1 << info(row.format).exponent_bits) - 1) << info(row.format).mantissa_bits)),
        bits_(reinterpret_cast<const Bits*>(row.data)) {}

  Bits operator[](Index i) const {
    const auto size = static_cast<Bits>(bits_[i] & std::numeric_limits<Bits>::max());
    return static_cast<Bits>((bits_[i] < 0) & (size <= infinity) ? -size : size);
  }
  bool is_finite(Bits rank) const { return rank > -infinity && rank < infinity; }

  const Bits infinity;

 private:
  const Bits* bits_;
};

template <class Bits>
bool are_largest(const Ranks<Bits> ranks, Index count, std::span<const double> choices) {
  const auto room = numerics::Dense<Bits>::allocate(1, count);
  Bits* __restrict const others = room.data;
  for (Index i = 0; i < count; ++i) others[i] = ranks[i];
  Bits last = ranks.infinity;
  for (const double place : choices) {
    if (place < 0 || place >= static_cast<double>(count)) return false;
    // A choice that is repeated finds -inf.
    const Bits rank = std::exchange(others[static_cast<Index>(place)], -ranks.infinity);
    if (!ranks.is_finite(rank)) return false;
    last = std::min(last, rank);
  }
  Bits next = last;
  for (Index i = 0; i < count; ++i) next = std::max(next, others[i]);
  return next == last;
}

template <class Bits>
std::optional<Index> first_largest(const Ranks<Bits> ranks, Index count) {
  constexpr Index run = 1024;
  auto top = std::numeric_limits<Bits>::min();
  Index place = 0;
  for (Index first = 0; first < count; first += run) {
    Bits own = top;
    for (Index i = first, end = std::min(first + run, count); i < end; ++i) own = std::max(own, ranks[i]);
    if (std::exchange(top, own) < own) place = first;
  }
  if (!ranks.is_finite(top)) return std::nullopt;
  while (ranks[place] != top) ++place;
  return place;
}

}  // namespace

bool are_largest(const Tile& row, std::span<const double> choices) {
  return row.format == Format::f32 ? are_largest(Ranks<std::int32_t>(row), row.columns, choices)
                                   : are_largest(Ranks<std::int16_t>(row), row.columns, choices);
}

std::optional<Index> first_largest(const Tile& row) {
  return row.format == Format::f32 ? first_largest(Ranks<std::int32_t>(row), row.columns)
                                   : first_largest(Ranks<std::int16_t>(row), row.columns);
}

}  // namespace radiance
