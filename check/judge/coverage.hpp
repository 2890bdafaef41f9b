// Tells whether regions cover a tensor exactly once, without a bit for each element.
#pragma once

#include "radiance/core/random.hpp"
#include "radiance/core/region.hpp"

namespace radiance {

/// The sum of a box's pseudo-random weights, one for each element, modulo 2^64. An element's weight is a product over
/// the axes of hash(i + 1) - hash(i), so the sum telescopes. Boxes that tile a tensor add up to the tensor's own sum;
/// others do so only by a chance of about 2^-50.
inline std::uint64_t box_checksum(const Position& origin, std::span<const Index> extents) {
  std::uint64_t product = 1;
  for (Index axis = 0; axis < std::ssize(extents); ++axis) {
    const auto hash = [axis](Index position) { return Random(position * max_rank + axis).bits(); };
    product *= hash(origin[axis] + extents[axis]) - hash(origin[axis]);
  }
  return product;
}

}  // namespace radiance
