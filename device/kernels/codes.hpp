// Operands that may hold codes of a byte or less, converted in software.
#pragma once

#include <algorithm>

#include "batch.hpp"

namespace radiance::kernels {

/// Of any float or code format and any strides. The last axis of a packed format counts nibbles.
struct Coded {
  gpu::View view;
  int mantissa_bits = 0, bias = 0;
  float largest = 0;
  bool is_code = false;

  explicit Coded(const Tensor* tensor) : view(tensor) {
    if (tensor == nullptr || domain_of(tensor->format) != Domain::code) return;
    is_code = true;
    mantissa_bits = info(tensor->format).mantissa_bits;
    bias = info(tensor->format).bias;
    largest = static_cast<float>(largest_finite(tensor->format));
  }

  RADIANCE_DEVICE explicit operator bool() const { return view.data != nullptr; }

  /// `row` is an offset in elements, and `stride` that of the last axis.
  RADIANCE_DEVICE float at(Index row, Index stride, int column) const {
    const Format format = view.format;
    if (!is_code) {
      const gpu::Scalar element{view.data + (row + column * stride) * (format == Format::f32 ? 4 : 2), format};
      return element.value(element.load());
    }
    const bool is_packed = format == Format::e2m1x2 || format == Format::u4x2;
    int code = static_cast<int>(view.data[row + (is_packed ? column / 2 : column) * stride]);
    if (is_packed) code = code >> column % 2 * 4 & 15;
    if (format == Format::i8) return static_cast<std::int8_t>(code);
    if (format == Format::u8 || format == Format::u4x2) return static_cast<float>(code);
    if (format == Format::e8m0) return code == 255 ? NAN : gpu::bit_cast<float>(code == 0 ? 1 << 22 : code << 23);
    if (format == Format::e5m2) return gpu::widen(gpu::F16{static_cast<std::uint16_t>(code << 8)});
    const int sign = is_packed ? 8 : 128;
    const int exponent = (code & (sign - 1)) >> mantissa_bits;
    const int units = (code & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
    const float size = static_cast<float>(units) * power_of_two(gpu::larger(exponent, 1) - bias - mantissa_bits);
    const bool is_nan = size > largest || (format == Format::e4m3fnuz && code == sign);
    return is_nan ? NAN : (code & sign) != 0 ? -size : size;
  }

  /// An FP8 code saturates, and rounds to nearest even.
  RADIANCE_DEVICE void store(float value, Index i, Index j, Index k, Index l) const {
    if (!is_code) return view.store(value, i, j, k, l);
    const bool is_fnuz = view.format == Format::e4m3fnuz;
    const float size = fminf(fabsf(value), largest);
    const int exponent = gpu::larger((gpu::bit_cast<int>(size) >> 23) - 127, 1 - bias);
    int code = ((exponent + bias - 1) << mantissa_bits) +
               static_cast<int>(rintf(size * power_of_two(mantissa_bits - exponent)));
    if (gpu::bit_cast<int>(value) < 0 && (code != 0 || !is_fnuz)) code |= 128;
    *view.at<std::uint8_t>(i, j, k, l) = static_cast<std::uint8_t>(value == value ? code : is_fnuz ? 128 : 127);
  }

  static RADIANCE_DEVICE float power_of_two(int exponent) { return gpu::bit_cast<float>((exponent + 127) << 23); }
};

/// An optional operand of one element, which is 1 if absent.
RADIANCE_DEVICE float factor_of(const gpu::View& scale) { return scale ? scale(0) : 1; }

/// A matrix of codes, or a stack of them, whose blocks each have a scale and perhaps a zero point.
struct ScaledMatrix {
  Coded codes, scales, zeros;
  int columns, block_rows, block_columns;

  ScaledMatrix(const Tensor& matrix, const Tensor* scale, const Tensor* zero = nullptr)
      : codes(&matrix),
        scales(scale),
        zeros(zero),
        columns(static_cast<int>(matrix.shape.back()) * (is_packed(matrix.format) ? 2 : 1)),
        block_rows(block_size(matrix.shape.end()[-2], scale != nullptr ? scale->shape.end()[-2] : 1)),
        block_columns(block_size(columns, scale != nullptr ? scale->shape.back() : 1)) {
    // A single matrix is a stack of one.
    for (Coded* each : {&codes, &scales, &zeros}) {
      if (matrix.rank() == 2) std::shift_right(each->view.strides, each->view.strides + 3, 1);
    }
  }

  /// The sum of `other(column)` times this row's values. `other` has one scale over each `stretch` of columns.
  template <class Other, class OtherScale>
  RADIANCE_DEVICE float dot(int matrix, int row, int stretch, const Other& other, const OtherScale& other_scale) const {
    const int step = gpu::smaller(gpu::smaller(stretch, block_columns), 128);
    float total = 0;
    for (int first = 0; first < columns; first += step) {
      const float zero = zeros ? per_block(zeros, matrix, row, first) : codes.view.format == Format::u4x2 ? 8 : 0;
      float sum = 0;
      for (int column = first; column < gpu::smaller(first + step, columns); ++column)
        sum = gpu::multiply_add(element(codes, matrix, row, column) - zero, other(column), sum);
      total = gpu::multiply_add(sum * other_scale(first), scales ? per_block(scales, matrix, row, first) : 1, total);
    }
    return total;
  }
  template <class Other>
  RADIANCE_DEVICE float dot(int matrix, int row, const Other& other) const {
    return dot(matrix, row, columns, other, [](int) { return 1.0F; });
  }

  RADIANCE_DEVICE float element(const Coded& of, int matrix, int row, int column) const {
    return of.at(of.view.offset(matrix, row), of.view.strides[2], column);
  }
  RADIANCE_DEVICE float per_block(const Coded& of, int matrix, int row, int column) const {
    return element(of, matrix, row / block_rows, column / block_columns);
  }

  static int block_size(Index extent, Index blocks) {
    int size = blocks == extent ? 1 : 16;
    while (ceil_div(extent, size) > blocks) size *= 2;
    return size;
  }
};

}  // namespace radiance::kernels
