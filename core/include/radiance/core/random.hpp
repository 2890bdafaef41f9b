#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "radiance/core/tensor.hpp"

namespace radiance {

/// A counter-based generator in integer arithmetic, so a case line means the same values on every platform.
class Random {
 public:
  explicit constexpr Random(std::uint64_t seed) : state_(scramble(seed)) {}

  /// An independent stream. It does not advance this one.
  constexpr Random fork(Index key) const { return Random(state_ ^ scramble(static_cast<std::uint64_t>(key) + 1)); }
  constexpr Random fork(std::string_view key) const {
    Random stream = *this;
    for (const char letter : key) stream = stream.fork(letter);
    return stream;
  }

  /// This stream, so many draws on.
  constexpr Random after(std::uint64_t draws) const {
    Random later = *this;
    later.state_ += draws * step;
    return later;
  }

  constexpr std::uint64_t bits() { return scramble(state_ += step); }
  /// In [low, high], both included.
  constexpr Index between(Index low, Index high) {
    return low + static_cast<Index>(bits() % static_cast<std::uint64_t>(high - low + 1));
  }
  constexpr double uniform(double low = 0, double high = 1) {
    return low + (high - low) * static_cast<double>(static_cast<Index>(bits() >> 11)) * 0x1p-53;
  }
  constexpr bool chance(double probability) { return uniform() < probability; }
  constexpr double sign() { return (bits() & 1) != 0 ? 1 : -1; }
  /// Bell-shaped with mean 0 and variance 1: the sum of four uniform draws.
  constexpr double normal() {
    const std::uint64_t word = bits();
    const auto total =
        static_cast<Index>((word & 0xFFFF) + (word >> 16 & 0xFFFF) + (word >> 32 & 0xFFFF) + (word >> 48));
    return static_cast<double>(total - 131070) * (1.7320508075688772 / 65536);
  }
  template <class T>
  T pick(const std::vector<T>& values) {
    return values[bits() % values.size()];
  }
  template <class T>
  void shuffle(std::vector<T>& values) {
    for (std::size_t left = values.size(); left > 1; --left) std::swap(values[left - 1], values[bits() % left]);
  }

 private:
  static constexpr std::uint64_t step = 0x9E3779B97F4A7C15;

  // The SplitMix64 finaliser.
  static constexpr std::uint64_t scramble(std::uint64_t word) {
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9;
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB;
    return word ^ (word >> 31);
  }

  std::uint64_t state_;
};

}  // namespace radiance
