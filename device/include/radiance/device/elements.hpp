// The element types of kernels, and strided views of operands. None of this is shared with the reference.
#pragma once

#include "radiance/core/kernel.hpp"
#include "radiance/device/portable.hpp"

namespace radiance::gpu {

struct Bf16 {
  std::uint16_t bits;
};
struct F16 {
  std::uint16_t bits;
};

RADIANCE_DEVICE float widen(float value) { return value; }
RADIANCE_DEVICE float widen(Bf16 value) { return bit_cast<float>(std::uint32_t{value.bits} << 16); }
RADIANCE_DEVICE float widen(F16 value) {
#ifdef RADIANCE_CUDA
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#elif defined(RADIANCE_HIP)
  return static_cast<float>(bit_cast<_Float16>(value));
#else
  const std::uint32_t shifted = (value.bits & 0x7FFFU) << 13;
  const bool is_finite = (value.bits & 0x7C00) != 0x7C00;
  const float size = is_finite ? bit_cast<float>(shifted) * 0x1p112F : bit_cast<float>(shifted | 0x7F800000);
  return bit_cast<float>(bit_cast<std::uint32_t>(size) | (value.bits & 0x8000U) << 16);
#endif
}

#ifdef RADIANCE_HIP
RADIANCE_DEVICE F16 to_f16(float value) { return bit_cast<F16>(static_cast<_Float16>(value)); }
#elif defined(RADIANCE_EMULATOR)
// g++ 11 has no _Float16.
inline F16 to_f16(float value) {
  const float size = std::abs(value);
  const std::uint32_t rebiased = bit_cast<std::uint32_t>(size) - (112U << 23);
  std::uint32_t bits = (rebiased + 0xFFF + (rebiased >> 13 & 1)) >> 13;
  // Floats next to 0.5 lie as far apart as subnormal halves do, so this sum rounds to one.
  if (size < 0x1p-14F) bits = bit_cast<std::uint32_t>(size + 0.5F) - bit_cast<std::uint32_t>(0.5F);
  if (!(size < 65520)) bits = std::isnan(size) ? 0x7E00 : 0x7C00;
  return {static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0))};
}
#endif

/// Rounds to nearest even.
template <class T>
RADIANCE_DEVICE T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    T result;
#ifdef RADIANCE_CUDA
    if constexpr (std::is_same_v<T, Bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    if constexpr (std::is_same_v<T, F16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
    if constexpr (std::is_same_v<T, Bf16>) {
      const auto bits = bit_cast<std::uint32_t>(value);
      result.bits = static_cast<std::uint16_t>(value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    } else {
      result = to_f16(value);
    }
#endif
    return result;
  }
}

/// One element of any float format. Loading it apart from widening it lets several loads be in flight.
struct Scalar {
  const std::byte* address;
  Format format;

  /// Its first and its last 16 bits. With a load for each width instead, the second would wait for the first.
  struct Halves {
    std::uint32_t first, last;
  };
  RADIANCE_DEVICE Halves load() const {
    const auto* const halves = reinterpret_cast<const std::uint16_t*>(address);
    return {halves[0], halves[format == Format::f32 ? 1 : 0]};
  }
  RADIANCE_DEVICE float value(const Halves& halves) const {
    if (format == Format::f16) return widen(F16{static_cast<std::uint16_t>(halves.first)});
    return bit_cast<float>(halves.last << 16 | (format == Format::f32 ? halves.first : 0));
  }
};

/// An operand of any float format and any strides. A null view stands for an absent operand.
struct View {
  std::byte* data = nullptr;
  Format format = Format::f32;
  Index strides[4] = {};

  View() = default;
  explicit View(const Tensor* tensor) {
    if (tensor == nullptr) return;
    data = tensor->data;
    format = tensor->format;
    for (Index axis = 0; axis < tensor->rank(); ++axis) strides[axis] = tensor->strides[axis];
  }
  explicit View(const Tensor& tensor) : View(&tensor) {}

  RADIANCE_DEVICE explicit operator bool() const { return data != nullptr; }
  RADIANCE_DEVICE Index offset(Index i, Index j = 0, Index k = 0, Index l = 0) const {
    return i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }
  template <class T, class... Indices>
  RADIANCE_DEVICE T* at(Indices... index) const {
    return reinterpret_cast<T*>(data) + offset(index...);
  }
  template <class... Indices>
  RADIANCE_DEVICE Scalar scalar(Indices... index) const {
    return {data + offset(index...) * (format == Format::f32 ? 4 : 2), format};
  }
  template <class... Indices>
  RADIANCE_DEVICE float operator()(Indices... index) const {
    const Scalar element = scalar(index...);
    if (format == Format::f32) return *reinterpret_cast<const float*>(element.address);
    return element.value(element.load());
  }
  template <class... Indices>
  RADIANCE_DEVICE void store(float value, Indices... index) const {
    const std::uint16_t code = format == Format::f16 ? narrow<F16>(value).bits : narrow<Bf16>(value).bits;
    if (format == Format::f32) {
      *at<float>(index...) = value;
    } else {
      *at<std::uint16_t>(index...) = code;
    }
  }
};

RADIANCE_DEVICE float sigmoid(float x) { return fast_divide(1, 1 + fast_exp(-x)); }
RADIANCE_DEVICE float silu(float x) { return fast_divide(x, 1 + fast_exp(-x)); }

}  // namespace radiance::gpu
