// Runs of neighbouring elements. A kernel that is written on packs has a vector path, where its element type names a
// format, and a general one, where it is `Any`.
#pragma once

#include <numeric>
#include <type_traits>

#include "radiance/device/elements.hpp"

namespace radiance::gpu {

/// In place of an element type: whatever format each view has, at any alignment, one element at a time.
struct Any {};

template <class T>
inline constexpr bool is_any = std::is_same_v<T, Any>;
template <class T>
inline constexpr Format format_of = std::is_same_v<T, Bf16>  ? Format::bf16
                                    : std::is_same_v<T, F16> ? Format::f16
                                                             : Format::f32;

template <class T>
RADIANCE_DEVICE T smaller(T left, T right) {
  return left < right ? left : right;
}
template <class T>
RADIANCE_DEVICE T larger(T left, T right) {
  return left < right ? right : left;
}

/// An array that can be returned, and that is aligned for the widest load that fits it.
template <class T, int Count>
struct alignas(std::gcd(sizeof(T) * Count, 16U)) Vector {
  T items[Count];

  RADIANCE_DEVICE T& operator[](int i) { return items[i]; }
  RADIANCE_DEVICE const T& operator[](int i) const { return items[i]; }
};
template <int Count>
using Floats = Vector<float, Count>;

/// Elements as they were loaded. They are widened where they are used, so a load in flight holds few registers.
template <class T, int Count>
struct Pack {
  using Element = std::conditional_t<is_any<T>, float, T>;
  static constexpr bool is_paired = sizeof(Element) == 2 && Count > 1;

  std::conditional_t<is_paired, Vector<std::uint32_t, (Count + 1) / 2>, Vector<Element, Count>> words;

  RADIANCE_DEVICE float operator[](int i) const {
    if constexpr (!is_paired) {
      return widen(words[i]);
    } else if constexpr (std::is_same_v<T, Bf16>) {
      return bit_cast<float>(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
    } else {
      return widen(T{static_cast<std::uint16_t>(words[i / 2] >> i % 2 * 16)});
    }
  }
};

template <class T>
RADIANCE_DEVICE std::uint32_t narrow_pair(float low, float high) {
#ifdef RADIANCE_CUDA
  std::uint32_t pair;
  if constexpr (std::is_same_v<T, Bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if constexpr (std::is_same_v<T, F16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return narrow<T>(low).bits | std::uint32_t{narrow<T>(high).bits} << 16;
#endif
}

template <class T, int Count>
RADIANCE_DEVICE Pack<T, Count> narrow_pack(const Floats<Count>& values) {
  using Result = Pack<T, Count>;
  Result pack;
  RADIANCE_UNROLL
  for (int i = 0; i < Count; i += Result::is_paired ? 2 : 1) {
    if constexpr (Result::is_paired) {
      pack.words[i / 2] = narrow_pair<T>(values[i], values[i + 1]);
    } else {
      pack.words[i] = narrow<typename Result::Element>(values[i]);
    }
  }
  return pack;
}

template <class T, int Count>
RADIANCE_DEVICE Floats<Count> widen(const Pack<T, Count>& pack) {
  Floats<Count> values;
  RADIANCE_UNROLL
  for (int i = 0; i < Count; ++i) values[i] = pack[i];
  return values;
}

template <class T>
RADIANCE_DEVICE void store_whole(void* address, const T& value) {
#ifdef RADIANCE_CUDA
  // nvcc sometimes splits a plain assignment into four stores.
  if constexpr (sizeof value == sizeof(uint4)) {
    const auto words = bit_cast<uint4>(value);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words.x), "r"(words.y), "r"(words.z),
                 "r"(words.w)
                 : "memory");
    return;
  }
#endif
  *static_cast<T*>(address) = value;
}

/// The elements of a view along one axis, from some position on.
class Run {
 public:
  Run() = default;
  /// Only `Any` heeds `count`, and reads zeros past it. A vector path is chosen only where every pack is whole.
  RADIANCE_DEVICE Run(const View& view, int axis, Index offset, int count)
      : line_(view), offset_(offset), count_(count) {
    line_.strides[1] = view.strides[axis];
    line_.strides[0] = 1;
  }

  /// The same run, moved by a distance in elements. Constant multiples of a stride are cheaper than a new offset.
  RADIANCE_DEVICE Run operator+(Index distance) const {
    Run moved = *this;
    moved.offset_ += distance;
    return moved;
  }

  /// The rest of the run. With an element type, its elements are contiguous.
  template <class T>
  RADIANCE_DEVICE Run from(int first) const {
    Run rest = *this + first * (is_any<T> ? line_.strides[1] : 1);
    rest.count_ -= first;
    return rest;
  }

  template <class T>
  RADIANCE_DEVICE void prefetch() const {
    if constexpr (!is_any<T>) gpu::prefetch(line_.at<T>(offset_));
  }

  template <class T, int Count>
  RADIANCE_DEVICE Pack<T, Count> gather() const {
    Vector<typename Pack<T, Count>::Element, Count> items;
    RADIANCE_UNROLL
    for (int i = 0; i < Count; ++i) {
      if constexpr (is_any<T>) {
        items[i] = i < count_ ? line_(offset_, i) : 0;
      } else {
        items[i] = *line_.at<T>(offset_, i);
      }
    }
    return bit_cast<Pack<T, Count>>(items);
  }

  template <class T, int Count>
  RADIANCE_DEVICE void scatter(const Pack<T, Count>& pack) const {
    const auto items = bit_cast<Vector<typename Pack<T, Count>::Element, Count>>(pack);
    RADIANCE_UNROLL
    for (int i = 0; i < Count; ++i) {
      if constexpr (is_any<T>) {
        if (i < count_) line_.store(items[i], offset_, i);
      } else {
        *line_.at<T>(offset_, i) = items[i];
      }
    }
  }

  /// With an element type, these two need contiguous and aligned elements: see `holds_packs`.
  template <class T, int Count>
  RADIANCE_DEVICE Pack<T, Count> load() const {
    if constexpr (is_any<T>) {
      return gather<T, Count>();
    } else {
      return *reinterpret_cast<const Pack<T, Count>*>(line_.at<T>(offset_));
    }
  }

  template <class T, int Count>
  RADIANCE_DEVICE void store(const Pack<T, Count>& pack) const {
    if constexpr (is_any<T>) {
      scatter(pack);
    } else {
      store_whole(line_.at<T>(offset_), pack);
    }
  }

  template <class T, int Count>
  RADIANCE_DEVICE void store(const Floats<Count>& values) const {
    store(narrow_pack<T>(values));
  }

 private:
  View line_;
  Index offset_ = 0;
  int count_ = 0;
};

inline bool is_aligned(const void* address, Index bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

/// Whether each row of a tensor starts a run of aligned packs of `count` elements. An absent tensor does.
inline bool holds_packs(const Tensor* tensor, Format format, Index count) {
  if (tensor == nullptr) return true;
  if (tensor->format != format) return false;
  if (count == 1) return true;
  for (Index axis = 0; axis + 1 < tensor->rank(); ++axis) {
    if (tensor->shape[axis] > 1 && tensor->strides[axis] % count != 0) return false;
  }
  return tensor->strides.back() == 1 && tensor->shape.back() % count == 0 &&
         is_aligned(tensor->data, count * tensor->element_bytes());
}

/// Calls `body` with a value of the 16-bit element type of `format` if `is_fit`, and otherwise with `Any`.
template <class Body>
void with_element_type(Format format, bool is_fit, const Body& body) {
  if (is_fit && format == Format::bf16) return body(Bf16{});
  if (is_fit && format == Format::f16) return body(F16{});
  body(Any{});
}

}  // namespace radiance::gpu
