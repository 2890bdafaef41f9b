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
#else
  return static_cast<float>(bit_cast<_Float16>(value));
#endif
}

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
      result = bit_cast<F16>(static_cast<_Float16>(value));
    }
#endif
    return result;
  }
}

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
  RADIANCE_DEVICE float operator()(Indices... index) const {
    // Loading apart from converting lets several loads be in flight.
    const std::uint32_t bits = format == Format::f32 ? *at<std::uint32_t>(index...) : *at<std::uint16_t>(index...);
    if (format == Format::f16) return widen(F16{static_cast<std::uint16_t>(bits)});
    return bit_cast<float>(format == Format::bf16 ? bits << 16 : bits);
  }
  template <class... Indices>
  RADIANCE_DEVICE void store(float value, Indices... index) const {
    if (format == Format::bf16) *at<Bf16>(index...) = narrow<Bf16>(value);
    if (format == Format::f16) *at<F16>(index...) = narrow<F16>(value);
    if (format == Format::f32) *at<float>(index...) = value;
  }
};

RADIANCE_DEVICE float sigmoid(float x) { return fast_divide(1, 1 + fast_exp(-x)); }
RADIANCE_DEVICE float silu(float x) { return fast_divide(x, 1 + fast_exp(-x)); }

}  // namespace radiance::gpu
