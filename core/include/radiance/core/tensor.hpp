#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "radiance/core/format.hpp"

namespace radiance {

using Index = std::int64_t;
using Shape = std::vector<Index>;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return ceil_div(value, multiple) * multiple; }

Index element_count(const Shape& shape);
Shape dense_strides(const Shape& shape);
std::string to_string(const Shape& shape);

/// A strided view. Copies share the bytes. `data` is a device address in a Launch and a host address elsewhere.
struct Tensor {
  Format format = Format::f32;
  Shape shape;
  Shape strides;  ///< In elements.
  std::byte* data = nullptr;
  std::shared_ptr<void> owner;

  /// Dense and uninitialised.
  static Tensor allocate(Format format, const Shape& shape);
  static Tensor from_values(Format format, const Shape& shape, std::span<const double> values);

  Index rank() const { return static_cast<Index>(shape.size()); }
  Index size() const { return element_count(shape); }
  Index element_bytes() const { return info(format).bytes; }
  Index bytes() const { return size() * element_bytes(); }
  /// From the first element to just past the last, gaps included.
  Index span_bytes() const;
  bool is_dense() const;

  std::byte* address(std::span<const Index> index) const;
  double value(const Shape& index) const;
  void set(const Shape& index, double value) const;
  /// Every element in C order.
  std::vector<double> values() const;

  Tensor slice(Index axis, Index begin, Index count) const;
  /// Fixes `axis` at `position` and drops it.
  Tensor select(Index axis, Index position) const;
  /// A dense copy.
  Tensor clone() const;
};

std::uint64_t load_bits(const std::byte* address, Index bytes);
void store_bits(std::byte* address, Index bytes, std::uint64_t bits);

/// Visits the first index of each run along the last axis, in C order.
void for_each_row(const Shape& shape, const std::function<void(const Shape&)>& visit);

/// The tensors must agree in shape and element size.
void copy_elements(const Tensor& source, const Tensor& destination);
/// Like memcpy, on all cores if it is large.
void copy_bytes(std::byte* destination, const std::byte* source, Index bytes);
bool same_bits(const Tensor& left, const Tensor& right);

}  // namespace radiance
