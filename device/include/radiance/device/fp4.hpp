// NVFP4 in software. Twice an e2m1 value is an integer up to 12, so products are summed exactly as bytes.
#pragma once

#include "radiance/device/packs.hpp"

namespace radiance::gpu {

/// Turns the four e2m1 codes in the low half of a word into twice their values, a byte each. A whole wave builds one.
class E2m1Decoder {
 public:
  /// Zero for a negative code.
  RADIANCE_DEVICE std::uint32_t positive_parts(std::uint32_t codes) const {
    std::uint32_t bytes = 0;
#ifdef RADIANCE_CUDA
    // A selector's top bit asks for the sign of the chosen byte, which is zero.
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(held_low_), "r"(high), "r"(codes));
#else
    RADIANCE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t code = codes >> 4 * i;
      const std::uint32_t doubled = ((code & 4) != 0 ? high : low) >> 8 * (code & 3) & 0xFF;
      bytes |= ((code & 8) != 0 ? 0 : doubled) << 8 * i;
    }
#endif
    return bytes;
  }

  RADIANCE_DEVICE std::uint32_t negative_parts(std::uint32_t codes) const { return positive_parts(codes ^ 0x88888888); }

  RADIANCE_DEVICE std::uint32_t signed_bytes(std::uint32_t codes) const {
    return (0x80808080 + positive_parts(codes) - negative_parts(codes)) ^ 0x80808080;
  }

 private:
  static constexpr std::uint32_t low = 0x03020100;
  static constexpr std::uint32_t high = 0x0C080604;
#ifdef RADIANCE_CUDA
  // The shuffle keeps it in a register. As a constant it would be moved into one again for each permutation.
  std::uint32_t held_low_ = shuffle(low + thread_index() % 32, 0);
#endif
};

/// Adds the products of four pairs of signed bytes.
RADIANCE_DEVICE int dot_bytes(std::uint32_t left, std::uint32_t right, int sum) {
#ifdef RADIANCE_CUDA
  return __dp4a(static_cast<int>(left), static_cast<int>(right), sum);
#else
  RADIANCE_UNROLL
  for (int i = 0; i < 4; ++i) sum += static_cast<std::int8_t>(left >> 8 * i) * static_cast<std::int8_t>(right >> 8 * i);
  return sum;
#endif
}

/// Two e4m3fn codes, the first in the low byte.
RADIANCE_DEVICE Floats<2> widen_e4m3_pair(std::uint16_t codes) {
#if defined(RADIANCE_CUDA) && __CUDA_ARCH__ >= 890
  Pack<F16, 2> halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves.words[0]) : "h"(codes));
  return {halves[0], halves[1]};
#else
  Floats<2> values;
  RADIANCE_UNROLL
  for (int i = 0; i < 2; ++i) {
    // In the place of an f16's fields, subnormals included, the code is worth 2^-8 of its value.
    const int code = codes >> 8 * i;
    const int magnitude = (code & 0x7F) == 0x7F ? 0x7FFF : (code & 0x7F) << 7;
    values[i] = 256 * widen(F16{static_cast<std::uint16_t>((code & 0x80) << 8 | magnitude)});
  }
  return values;
#endif
}

}  // namespace radiance::gpu
