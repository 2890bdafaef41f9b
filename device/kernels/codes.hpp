// Operands that may hold codes of a byte or less, and their conversions.
#pragma once

#include <algorithm>
#include <array>

#include "batch.hpp"

namespace radiance::kernels {

/// Rounds to a format of one byte or less, to nearest even.
struct Encoder {
  float largest;
  int mantissa_bits;  ///< 0 for int8.
  int least_field;    ///< The exponent field, in f32, of its smallest normal value.
  unsigned sign_bit;
  bool has_negative_zero;
  bool is_e4m3fn = mantissa_bits == 3 && largest == 448;

  Encoder(Format format, double qmax)
      : largest(static_cast<float>(qmax)),
        mantissa_bits(is_float(format) ? info(format).mantissa_bits : 0),
        least_field(128 - info(format).bias),
        sign_bit(is_packed(format) ? 8 : 128),
        has_negative_zero(format != Format::e4m3fnuz) {}

  // Adding a power of two whose last bit is the format's step leaves the count of steps in the sum's low bits.
  RADIANCE_DEVICE unsigned operator()(float value) const {
    if (value != value && mantissa_bits > 1) return has_negative_zero ? 127 : 128;
    const float magnitude = fminf(fabsf(value), largest);
    if (mantissa_bits == 0) return gpu::bit_cast<unsigned>(copysignf(magnitude, value) + 0x1.8p23F) & 255;
    const int field = gpu::larger(gpu::bit_cast<int>(magnitude) >> 23, least_field);
    const int steps = gpu::bit_cast<int>(magnitude + gpu::bit_cast<float>((field + 23 - mantissa_bits) << 23)) & 255;
    const auto code = static_cast<unsigned>(steps + ((field - least_field) << mantissa_bits));
    return gpu::bit_cast<int>(value) < 0 && (has_negative_zero || code != 0) ? code | sign_bit : code;
  }

  /// Each gives the codes of `values`, side by side from the lowest bits on.
  RADIANCE_DEVICE std::uint64_t operator()(const gpu::Floats<8>& values) const {
    return is_e4m3fn ? e4m3fn(values) : one_by_one(values);
  }
  RADIANCE_DEVICE std::uint64_t one_by_one(const gpu::Floats<8>& values) const {
    std::uint32_t words[2] = {};
    RADIANCE_UNROLL
    for (int i = 0; i < 8; ++i) words[i / 4] |= (*this)(values[i]) << (i % 4 * bits());
    return words[0] | std::uint64_t{words[1]} << (4 * bits());
  }
  RADIANCE_DEVICE std::uint64_t e4m3fn(const gpu::Floats<8>& values) const {
#ifdef RADIANCE_HOPPER
    gpu::Vector<std::uint16_t, 4> pairs;
    RADIANCE_UNROLL
    for (int i = 0; i < 4; ++i)
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    return gpu::bit_cast<std::uint64_t>(pairs);
#else
    return one_by_one(values);
#endif
  }
  // A code is a concave function of the magnitude, in three straight pieces. Adding 2^23 rounds each to a whole number.
  static RADIANCE_DEVICE std::uint32_t e2m1(const gpu::Floats<8>& values) {
    constexpr float whole = 0x1p23F;
    const auto last = gpu::bit_cast<std::uint32_t>(whole + 7);
    std::uint32_t codes = 0;
    std::uint32_t signs = 0;
    RADIANCE_UNROLL
    for (int i = 7; i >= 0; --i) {
      // Positive floats are ordered as their bits are, and Hopper takes the least of three integers at once.
      const auto piece = [&](float slope, float start) {
        return gpu::bit_cast<std::uint32_t>(gpu::multiply_add(fabsf(values[i]), slope, whole + start));
      };
      codes = codes * 16 + gpu::smaller(gpu::smaller(gpu::smaller(piece(2, 0), piece(1, 2)), piece(0.5F, 4)), last);
      signs = signs << 4 | gpu::bit_cast<std::uint32_t>(values[i]) >> 28;
    }
    return (codes - gpu::bit_cast<std::uint32_t>(whole) * 0x11111111) | (signs & 0x88888888);
  }
  RADIANCE_DEVICE int bits() const { return sign_bit == 8 ? 4 : 8; }
};

/// Where the scales of a matrix lie: in rows, or in the tiles that matrix units want.
struct ScaleOrder {
  enum class Layout : std::uint8_t { linear, blocked, aiter } layout = Layout::linear;
  int columns = 0;

  ScaleOrder() = default;
  ScaleOrder(const std::string& name, const Tensor& scales)
      : layout(name == "blocked" ? Layout::blocked
               : name == "aiter" ? Layout::aiter
                                 : Layout::linear),
        columns(static_cast<int>(scales.shape.back())) {}

  /// Where the scale of a block lies in a tiled layout, counted along the rows.
  RADIANCE_DEVICE unsigned place_of(unsigned i, unsigned j) const {
    return layout == Layout::blocked
               ? i / 128 * 128 * columns + j / 4 * 512 + 16 * (i % 32) + 4 * (i % 128 / 32) + j % 4
               : i / 32 * 32 * columns + j / 8 * 256 + 64 * (j % 4) + 4 * (i % 16) + 2 * (j % 8 / 4) + i % 32 / 16;
  }
  /// Turns the row and column of a block into those of its stored scale.
  RADIANCE_DEVICE void locate(int& i, int& j) const {
    if (layout == Layout::linear) return;
    const auto place = static_cast<int>(place_of(i, j));
    i = place / columns;
    j = place % columns;
  }
};

/// Of any float or code format and any strides. The last axis of a packed format counts nibbles.
struct Coded {
  gpu::View view;
  bool is_code;
  Encoder encode;
#ifdef RADIANCE_EMULATOR
  // Decoding each use of a code would take most of an emulated product's time.
  std::array<float, 256> table = [this] {
    std::array<float, 256> values{};
    for (int code = 0; is_code && code < (holds_nibbles() ? 16 : 256); ++code) values[code] = decoded(code);
    return values;
  }();
#endif

  explicit Coded(const Tensor* tensor)
      : view(tensor),
        is_code(tensor != nullptr && domain_of(tensor->format) == Domain::code),
        encode(view.format, is_code ? largest_finite(view.format) : 0) {}

  RADIANCE_DEVICE explicit operator bool() const { return view.data != nullptr; }

  /// `row` is an offset in elements, and `stride` that of the last axis.
  [[gnu::always_inline]] RADIANCE_DEVICE float at(Index row, Index stride, int column) const {
    const Format format = view.format;
    if (!is_code) {
      const gpu::Scalar element{view.data + (row + column * stride) * (format == Format::f32 ? 4 : 2), format};
      return element.value(element.load());
    }
    const bool is_packed = holds_nibbles();
    int code = static_cast<int>(view.data[row + (is_packed ? column >> 1 : column) * stride]);
    if (is_packed) code = code >> (column & 1) * 4 & 15;
#ifdef RADIANCE_EMULATOR
    return table[code];
#else
    return decoded(code);
#endif
  }

  RADIANCE_DEVICE bool holds_nibbles() const { return view.format == Format::e2m1x2 || view.format == Format::u4x2; }

  RADIANCE_DEVICE float decoded(int code) const {
    const Format format = view.format;
    if (format == Format::i8) return static_cast<std::int8_t>(code);
    if (format == Format::u8 || format == Format::u4x2) return static_cast<float>(code);
    if (format == Format::e8m0) return code == 255 ? NAN : gpu::bit_cast<float>(code == 0 ? 1 << 22 : code << 23);
    if (format == Format::e5m2) return gpu::widen(gpu::F16{static_cast<std::uint16_t>(code << 8)});
    const int sign = holds_nibbles() ? 8 : 128;
    const int mantissa_bits = encode.mantissa_bits;
    const int exponent = (code & (sign - 1)) >> mantissa_bits;
    const int units = (code & ((1 << mantissa_bits) - 1)) + (gpu::smaller(exponent, 1) << mantissa_bits);
    const float size = static_cast<float>(units) *
                       gpu::bit_cast<float>((gpu::larger(exponent, 1) + encode.least_field - 1 - mantissa_bits) << 23);
    const bool is_nan = size > encode.largest || (format == Format::e4m3fnuz && code == sign);
    return is_nan ? NAN : (code & sign) != 0 ? -size : size;
  }
};

/// An optional operand of one element, which is 1 if absent.
RADIANCE_DEVICE float factor_of(const gpu::View& scale) { return scale ? scale(0) : 1; }

/// A matrix of codes, or a stack of them, whose blocks each have a scale and perhaps a zero point.
struct ScaledMatrix {
  Coded codes, scales, zeros;
  int columns, block_rows, block_columns;
  ScaleOrder order;

  ScaledMatrix(const Tensor& matrix, const Tensor* scale, const Tensor* zero = nullptr,
               const std::string& layout = "linear")
      : codes(&matrix),
        scales(scale),
        zeros(zero),
        columns(static_cast<int>(matrix.shape.back()) * (is_packed(matrix.format) ? 2 : 1)),
        block_rows(block_size(matrix.shape.end()[-2], scale != nullptr ? scale->shape.end()[-2] : 1)),
        block_columns(block_size(columns, scale != nullptr ? scale->shape.back() : 1)) {
    if (layout != "linear" && scale != nullptr && scale->element_bytes() == 1) {
      order = {layout, *scale};
      block_rows = 1;
      block_columns = scale->format == Format::e8m0 ? 32 : 16;
    }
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
        sum += (element(codes, matrix, row, column) - zero) * other(column);
      total = gpu::multiply_add(sum * other_scale(first), scales ? per_block(scales, matrix, row, first) : 1, total);
    }
    return total;
  }
  template <class Other>
  RADIANCE_DEVICE float dot(int matrix, int row, const Other& other) const {
    return dot(matrix, row, columns, other, [](int) { return 1.0F; });
  }

  [[gnu::always_inline]] RADIANCE_DEVICE float element(const Coded& of, int matrix, int row, int column) const {
    return of.at(of.view.offset(matrix, row), of.view.strides[2], column);
  }
  RADIANCE_DEVICE float per_block(const Coded& of, int matrix, int row, int column) const {
    row /= block_rows;
    column /= block_columns;
    order.locate(row, column);
    return element(of, matrix, row, column);
  }

  static int block_size(Index extent, Index blocks) {
    int size = blocks == extent ? 1 : 16;
    while (ceil_div(extent, size) > blocks) size *= 2;
    return size;
  }
};

}  // namespace radiance::kernels
