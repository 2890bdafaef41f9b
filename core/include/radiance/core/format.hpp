#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace radiance {

/// Element formats. An element of `e2m1x2` or `u4x2` is one byte with two values, the even one in the low nibble; the
/// codec works on one nibble.
enum class Format : std::uint8_t {
  bf16,
  f16,
  f32,
  f64,
  e4m3fn,
  e4m3fnuz,
  e5m2,
  e8m0,
  e2m1x2,
  i32,
  i64,
  u8,
  boolean,
  i8,
  u4x2
};

/// What a format's elements are to an op. One real or index format can stand in for another; a code format cannot.
enum class Domain : std::uint8_t {
  real,   ///< Floats of 16 bits or more.
  code,   ///< Quantised values, of a byte or less.
  index,  ///< Positions, counts and flags.
};

enum class Rounding : std::uint8_t { nearest_even, ties_away, toward_zero };

/// How a format spends the codes that are not ordinary numbers.
enum class Specials : std::uint8_t {
  ieee,               ///< The top exponent holds infinities and NaNs.
  nan_all_ones,       ///< No infinity; only the all-ones magnitude is NaN.
  nan_negative_zero,  ///< No infinity; the code of -0 is NaN.
  none,
  integer,
};

struct FormatInfo {
  Format format;
  std::string_view name;
  int bytes;
  int exponent_bits;
  int mantissa_bits;
  int bias;
  bool is_signed;
  Specials specials;
};

std::span<const FormatInfo> all_formats();
const FormatInfo& info(Format format);
inline std::string_view name(Format format) { return info(format).name; }
inline bool is_float(Format format) { return info(format).specials != Specials::integer; }
inline bool is_packed(Format format) { return format == Format::e2m1x2 || format == Format::u4x2; }
inline Domain domain_of(Format format) {
  if (info(format).bytes == 1 && format != Format::boolean) return Domain::code;
  return is_float(format) ? Domain::real : Domain::index;
}

/// Accepts our names and those of torch, NumPy and safetensors, in any letter case.
std::optional<Format> parse_format(std::string_view text);

double largest_finite(Format format);
double smallest_normal(Format format);
/// The distance between neighbouring values at the magnitude of `value`.
double ulp(Format format, double value);

double decode(Format format, std::uint64_t bits);
/// Overflow gives infinity; in a format without one, NaN; in a format with neither, the largest value.
std::uint64_t encode(Format format, double value, Rounding rounding = Rounding::nearest_even);
/// Rounds to nearest even and stores the codes one after another.
void encode_all(Format format, std::span<const double> values, std::byte* destination);
inline double round_to(Format format, double value, Rounding rounding = Rounding::nearest_even) {
  return decode(format, encode(format, value, rounding));
}

/// Steps between two codes. The zeros are one value. Two NaNs are 0 apart; NaN and a number have no distance.
std::optional<std::uint64_t> ulp_distance(Format format, std::uint64_t left, std::uint64_t right);

}  // namespace radiance
