// One vector register, at whatever width the library is built for.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>
#ifdef __SSE__
#include <immintrin.h>
#endif

#include "radiance/core/tensor.hpp"

namespace radiance::numerics {

#ifdef __AVX512F__
inline constexpr Index vector_bytes = 64;
#elif defined(__AVX__)
inline constexpr Index vector_bytes = 32;
#else
inline constexpr Index vector_bytes = 16;
#endif
inline constexpr Index vector_registers = vector_bytes == 64 ? 32 : 16;

template <class T>
inline constexpr Index width = vector_bytes / sizeof(T);

template <class T, Index Count>
struct VectorOf {
  using Type [[gnu::vector_size(Count * sizeof(T))]] = T;
};
template <class T, Index Count = width<T>>
using Lanes = typename VectorOf<T, Count>::Type;

template <class T, Index Count = width<T>>
Lanes<T, Count> load_lanes(const void* source) {
  Lanes<T, Count> lanes;
  std::memcpy(&lanes, source, sizeof lanes);
  return lanes;
}

template <class Vector>
void store_lanes(void* destination, Vector lanes) {
  std::memcpy(destination, &lanes, sizeof lanes);
}

/// The integers that a comparison gives, which are as wide as the lanes.
template <class Vector>
using BitsOf = decltype(Vector{} < Vector{});

template <class Bits>
bool all_set(Bits comparison) {
  std::uint64_t common = ~std::uint64_t{0};
  for (const std::uint64_t word : std::bit_cast<std::array<std::uint64_t, sizeof comparison / 8>>(comparison))
    common &= word;
  return ~common == 0;
}

template <class Vector>
Vector magnitude(Vector lanes) {
  return std::bit_cast<Vector>(std::bit_cast<BitsOf<Vector>>(lanes) & ~std::bit_cast<BitsOf<Vector>>(-Vector{}));
}

/// `size` must not be negative.
template <class Vector>
Vector with_sign(Vector size, Vector sign) {
  using Bits = BitsOf<Vector>;
  return std::bit_cast<Vector>(std::bit_cast<Bits>(size) |
                               (std::bit_cast<Bits>(sign) & std::bit_cast<Bits>(-Vector{})));
}

/// The largest power of two that is at most each magnitude, kept between two others.
template <class Vector, class T>
Vector binade_within(Vector values, T lowest, T highest) {
  // Powers of two differ only in their top 16 bits, and every vector unit can clamp those in two instructions.
  using Words = Lanes<std::int16_t>;
  const auto words = [](T power) { return std::bit_cast<Words>(Vector{} + power); };
  const Words power = std::bit_cast<Words>(values) & words(std::numeric_limits<T>::infinity());
  const Words low = words(lowest);
  const Words high = words(highest);
  const Words raised = power > low ? power : low;
  return std::bit_cast<Vector>(raised < high ? raised : high);
}

// The same for one value, so that a formula can serve both.
inline double magnitude(double value) { return std::abs(value); }
inline double with_sign(double size, double sign) { return std::copysign(size, sign); }
inline double binade_within(double value, double lowest, double highest) {
  // Positive doubles are ordered as their bits are, and integers clamp in fewer instructions.
  const auto bits = [](double number) { return std::bit_cast<std::int64_t>(number); };
  return std::bit_cast<double>(std::min(std::max(bits(value) & 0x7FF0000000000000, bits(lowest)), bits(highest)));
}

/// Every second lane of `low` and then of `high`, from lane `First` on.
template <int First, class Vector>
Vector alternate(Vector low, Vector high) {
  return [&]<std::size_t... Lane>(std::index_sequence<Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(low, high, (2 * Lane + First)...);
#else
    return __builtin_shuffle(low, high, BitsOf<Vector>{(2 * Lane + First)...});
#endif
  }(std::make_index_sequence<sizeof low / sizeof low[0]>());
}

/// Sums the lanes of each vector as a tree. The sums then lie one after another at the start of `vectors`.
template <class Vector, Index Count>
[[gnu::always_inline]] inline void sum_each(Vector (&vectors)[Count]) {
  constexpr int levels = std::countr_zero(sizeof vectors[0] / sizeof vectors[0][0]);
#pragma GCC unroll 4
  for (int level = 0; level < levels; ++level) {
    const Index left = (Count + (1 << level) - 1) >> level;
#pragma GCC unroll 16
    for (Index i = 0; i < left; i += 2) {
      const Vector low = vectors[i];
      const Vector high = vectors[i + 1 < left ? i + 1 : i];
      vectors[i / 2] = alternate<0>(low, high) + alternate<1>(low, high);
    }
  }
}

/// Intel's processors are a hundred times slower on subnormal results, which strong decay makes common.
class FlushingSubnormals {
#ifdef __SSE__
 public:
  FlushingSubnormals() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
  ~FlushingSubnormals() { _MM_SET_FLUSH_ZERO_MODE(before_); }

 private:
  unsigned before_ = _MM_GET_FLUSH_ZERO_MODE();
#endif
};

}  // namespace radiance::numerics
