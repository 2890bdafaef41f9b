#include "radiance/core/tensor.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "radiance/core/region.hpp"

namespace radiance {
namespace {

// Calls visit(left, right, bytes) on runs that are contiguous in both tensors.
template <class Visit>
void for_each_run_of_part(const Tensor& left, const Tensor& right, Visit visit) {
  const Index width = left.element_bytes();
  if (left.size() == 0) return;
  if (left.is_dense() && right.is_dense()) return visit(left.data, right.data, left.bytes());
  const Index columns = left.shape.back();
  const Index left_step = left.strides.back() * width;
  const Index right_step = right.strides.back() * width;
  for_each_row(left.shape, [&](const Shape& index) {
    std::byte* const first = left.address(index);
    std::byte* const second = right.address(index);
    if (left_step == width && right_step == width) return visit(first, second, columns * width);
    // A width that is known at compile time turns each memcpy or memcmp into one instruction.
    const auto each = [&](auto bytes) {
      for (Index column = 0; column < columns; ++column)
        visit(first + column * left_step, second + column * right_step, bytes);
    };
    if (width == 2) return each(std::integral_constant<Index, 2>());
    return width == 4 ? each(std::integral_constant<Index, 4>()) : each(width);
  });
}

// The same, with a large tensor split over the cores along its first long axis.
template <class Visit>
void for_each_run(const Tensor& left, const Tensor& right, Visit visit) {
  constexpr Index part_bytes = 1 << 18;
  if (left.bytes() < 8 * part_bytes) return for_each_run_of_part(left, right, visit);
  const Index axis = std::ranges::find_if(left.shape, [](Index extent) { return extent > 1; }) - left.shape.begin();
  const Index height = ceil_div(part_bytes, left.bytes() / left.shape[axis]);
#pragma omp parallel for
  for (Index first = 0; first < left.shape[axis]; first += height) {
    const Index count = std::min(height, left.shape[axis] - first);
    for_each_run_of_part(left.slice(axis, first, count), right.slice(axis, first, count), visit);
  }
}

}  // namespace

Index element_count(const Shape& shape) {
  Index count = 1;
  for (const Index extent : shape) count *= extent;
  return count;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<Index>(shape[axis - 1], 1);
  }
  return strides;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

Tensor Tensor::allocate(Format format, const Shape& shape) {
  const auto bytes = static_cast<std::size_t>(element_count(shape) * info(format).bytes);
  const std::shared_ptr<std::byte[]> memory(new std::byte[bytes]);
  return {format, shape, dense_strides(shape), memory.get(), memory};
}

Tensor Tensor::from_values(Format format, const Shape& shape, std::span<const double> values) {
  Tensor tensor = allocate(format, shape);
  if (tensor.size() != std::ssize(values)) throw std::invalid_argument("the values do not fill the shape");
  encode_all(format, values, tensor.data);
  return tensor;
}

Index Tensor::span_bytes() const {
  if (size() == 0) return 0;
  Index last = 0;
  for (Index axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return (last + 1) * element_bytes();
}

bool Tensor::is_dense() const {
  Index expected = 1;
  for (Index axis = rank() - 1; axis >= 0; --axis) {
    if (shape[axis] > 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

std::byte* Tensor::address(std::span<const Index> index) const {
  Index offset = 0;
  for (Index axis = 0; axis < rank(); ++axis) offset += index[axis] * strides[axis];
  return data + offset * element_bytes();
}

double Tensor::value(const Shape& index) const { return decode(format, load_bits(address(index), element_bytes())); }

void Tensor::set(const Shape& index, double value) const {
  store_bits(address(index), element_bytes(), encode(format, value));
}

std::vector<double> Tensor::values() const {
  const Tensor packed = is_dense() ? *this : clone();
  const Index width = element_bytes();
  std::vector<double> result(size());
  for (Index i = 0; i < std::ssize(result); ++i) result[i] = decode(format, load_bits(packed.data + i * width, width));
  return result;
}

Tensor Tensor::slice(Index axis, Index begin, Index count) const {
  Tensor view = *this;
  view.data += begin * strides[axis] * element_bytes();
  view.shape[axis] = count;
  return view;
}

Tensor Tensor::select(Index axis, Index position) const {
  Tensor view = slice(axis, position, 1);
  view.shape.erase(view.shape.begin() + axis);
  view.strides.erase(view.strides.begin() + axis);
  return view;
}

Tensor Tensor::clone() const {
  Tensor copy = allocate(format, shape);
  copy_elements(*this, copy);
  return copy;
}

std::uint64_t load_bits(const std::byte* address, Index bytes) {
  const auto load = [address](auto word) {
    std::memcpy(&word, address, sizeof word);
    return std::uint64_t{word};
  };
  if (bytes == 2) return load(std::uint16_t{});
  if (bytes == 4) return load(std::uint32_t{});
  return bytes == 1 ? load(std::uint8_t{}) : load(std::uint64_t{});
}

void store_bits(std::byte* address, Index bytes, std::uint64_t bits) {
  const auto store = [address](auto word) { std::memcpy(address, &word, sizeof word); };
  if (bytes == 2) return store(static_cast<std::uint16_t>(bits));
  if (bytes == 4) return store(static_cast<std::uint32_t>(bits));
  return bytes == 1 ? store(static_cast<std::uint8_t>(bits)) : store(bits);
}

void for_each_row(const Shape& shape, const std::function<void(const Shape&)>& visit) {
  if (element_count(shape) == 0) return;
  Shape index(shape.size(), 0);
  for (Index axis = 0; axis >= 0;) {
    visit(index);
    for (axis = std::ssize(shape) - 2; axis >= 0 && ++index[axis] == shape[axis]; --axis) index[axis] = 0;
  }
}

void copy_elements(const Tensor& source, const Tensor& destination) {
  for_each_run(source, destination,
               [](const std::byte* from, std::byte* to, auto bytes) { std::memcpy(to, from, bytes); });
}

void copy_bytes(std::byte* destination, const std::byte* source, Index bytes) {
  copy_elements({Format::u8, {bytes}, {1}, const_cast<std::byte*>(source)}, {Format::u8, {bytes}, {1}, destination});
}

bool same_bits(const Tensor& left, const Tensor& right) {
  if (left.shape != right.shape || left.format != right.format) return false;
  std::atomic<bool> same = true;
  for_each_run(left, right, [&](const std::byte* first, const std::byte* second, auto bytes) {
    if (same && std::memcmp(first, second, bytes) != 0) same = false;
  });
  return same;
}

Tile cut(const Tensor& tensor, const Region& region) {
  const Index width = tensor.element_bytes();
  Tile tile{tensor.format, tensor.address(region.origin), 1, 1, width, width};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const Index available = tensor.shape[axis] - region.origin[axis];
    Index count = 1;
    if (axis == region.row_axis) {
      count = tile.rows = region.rows < 0 ? available : region.rows;
      tile.row_stride = tensor.strides[axis] * width;
    } else if (axis == region.column_axis) {
      count = tile.columns = region.columns < 0 ? available : region.columns;
      tile.column_stride = tensor.strides[axis] * width;
    }
    if (region.origin[axis] < 0 || count > available) throw std::out_of_range("a region leaves its operand");
  }
  return tile;
}

}  // namespace radiance
