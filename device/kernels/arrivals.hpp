// Finds the last of a group of blocks, with a counter that nobody has to clear first.
#pragma once

#include "radiance/device/portable.hpp"

namespace radiance::kernels {

/// A count is stored scrambled across all 8 bytes, so a word that holds anything else is recognised and replaced:
/// leftovers pass for a count with a chance of `members` in 2^64. The last block puts the count back to zero, so from
/// the second launch on an arrival is one atomic addition. It orders no memory.
class Arrivals {
 public:
  using Word = unsigned long long;

  RADIANCE_DEVICE Arrivals(Word* counter, unsigned members) : counter_(counter), members_(members) {}

  /// Two steps, so that the block can work while the answer is on its way.
  RADIANCE_DEVICE Word arrive() const { return gpu::atomic_add(counter_, step); }

  RADIANCE_DEVICE bool was_last(Word found) const {
    // An addition to leftovers is lost. A failed exchange changes nothing, so one of the contenders soon succeeds.
    for (Word current = found + step; count(found) >= members_;) {
      const Word seen = gpu::atomic_compare_exchange(counter_, current, zero + step);
      if (seen == current) {
        found = zero;
      } else if (count(seen) < members_) {
        found = arrive();
      }
      current = seen;
    }
    if (count(found) + 1 < members_) return false;
    gpu::atomic_add(counter_, 0 - members_ * step);
    return true;
  }

 private:
  static constexpr Word zero = 0xB5AD4ECEDA1CE2A9;
  static constexpr Word step = 0x9E3779B97F4A7C15;
  static constexpr Word inverse_step = 0xF1DE83E19937733D;
  static_assert(step * inverse_step == 1);

  static RADIANCE_DEVICE Word count(Word word) { return (word - zero) * inverse_step; }

  Word* counter_;
  unsigned members_;
};

}  // namespace radiance::kernels
