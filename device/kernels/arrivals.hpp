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

  /// Counts this block, and says whether it was the last.
  RADIANCE_DEVICE bool arrive_last() const {
    const Word found = arrive();
    const Word earlier = count(found) < members_ ? count(found) : replace_leftovers(found + step);
    if (earlier + 1 < members_) return false;
    gpu::atomic_add(counter_, 0 - members_ * step);
    return true;
  }

 private:
  static constexpr Word zero = 0xB5AD4ECEDA1CE2A9;
  static constexpr Word step = 0x9E3779B97F4A7C15;
  static constexpr Word inverse_step = 0xF1DE83E19937733D;
  static_assert(step * inverse_step == 1);

  RADIANCE_DEVICE Word arrive() const { return gpu::atomic_add(counter_, step); }
  static RADIANCE_DEVICE Word count(Word word) { return (word - zero) * inverse_step; }

  /// An addition to leftovers is lost, so the block arrives again. Returns how many did before it.
  RADIANCE_DEVICE Word replace_leftovers(Word current) const {
    // A failed exchange changes nothing, so one of the contenders soon succeeds.
    for (;;) {
      const Word seen = gpu::atomic_compare_exchange(counter_, current, zero + step);
      if (seen == current) return 0;
      if (count(seen) < members_) return count(arrive());
      current = seen;
    }
  }

  Word* counter_;
  unsigned members_;
};

}  // namespace radiance::kernels
