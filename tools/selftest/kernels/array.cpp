#include "array.hpp"

#include "arithmetic.hpp"
#include "radiance/device/elements.hpp"

namespace radiance::selftest {
namespace {

// Calls `visit` with a pointer to the format's element type.
template <class Visit>
void with_elements(Format format, std::byte* address, Visit visit) {
  if (format == Format::bf16) return visit(reinterpret_cast<gpu::Bf16*>(address));
  if (format == Format::f16) return visit(reinterpret_cast<gpu::F16*>(address));
  visit(reinterpret_cast<float*>(address));
}

}  // namespace

Array::Array(const Tensor& tensor, Rounding store_rounding, const Access& special)
    : base(tensor.data), format(tensor.format), rounding(store_rounding), access(special), rank(tensor.rank()) {
  std::ranges::copy(tensor.shape, shape.begin());
  std::ranges::copy(tensor.strides, strides.begin());
}

Array Array::at(Index axis, Index position) const {
  Array part = *this;
  part.offset += position * strides[axis];
  std::shift_left(part.shape.begin() + axis, part.shape.end(), 1);
  std::shift_left(part.strides.begin() + axis, part.strides.end(), 1);
  --part.rank;
  return part;
}

Array Array::operator[](Span span) const {
  Array part = *this;
  part.offset += span.begin * strides[0];
  part.shape[0] = span.count;
  return part;
}

Array Array::transposed() const {
  Array swapped = *this;
  std::swap(swapped.shape[0], swapped.shape[1]);
  std::swap(swapped.strides[0], swapped.strides[1]);
  return swapped;
}

std::byte* Array::row_address(Index row) const {
  const Index elements = offset + row * strides[0];
  const Index width = info(format).bytes;
  return access.address != nullptr ? access.address(base, elements, width) : base + elements * width;
}

Index Array::integer() const {
  const std::byte* const address = row_address(0);
  return format == Format::i32 ? *reinterpret_cast<const std::int32_t*>(address) : std::to_integer<Index>(*address);
}

Matrix Array::load() const {
  Matrix values(rank == 2 ? shape[0] : 1, shape[rank - 1]);
  const Index step = strides[rank - 1];
  for (Index i = 0; i < values.rows; ++i) {
    std::byte* const row = row_address(i);
    if (info(format).bytes == 1) {
      for (Index j = 0; j < values.columns; ++j) values(i, j) = std::to_integer<std::uint8_t>(row[j * step]);
      continue;
    }
    with_elements(format, row, [&](const auto* elements) {
      for (Index j = 0; j < values.columns; ++j) values(i, j) = gpu::widen(elements[j * step]);
    });
  }
  return values;
}

void Array::store(const Matrix& values) const {
  const Index columns = rank == 2 ? values.columns : std::ssize(values.values);
  const Index step = strides[rank - 1];
  for (Index i = 0; i < (rank == 2 ? values.rows : 1); ++i) {
    with_elements(format, row_address(i), [&]<class Element>(Element* elements) {
      for (Index j = 0; j < columns; ++j) {
        const float value = values[i * columns + j];
        elements[j * step] =
            gpu::narrow<Element>(rounding == Rounding::nearest_even ? value : narrowed(value, format, rounding));
      }
    });
  }
}

void Array::write_zeros() const {
  if (rank == 2) return store(Matrix(shape[0], shape[1]));
  for (Index i = 0; i < shape[0]; ++i) (*this)[i].write_zeros();
}

}  // namespace radiance::selftest
