#include "radiance/core/format.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "radiance/core/settings.hpp"

namespace radiance {
namespace {

constexpr std::array<FormatInfo, 15> formats{{
    {Format::bf16, "bf16", 2, 8, 7, 127, true, Specials::ieee},
    {Format::f16, "f16", 2, 5, 10, 15, true, Specials::ieee},
    {Format::f32, "f32", 4, 8, 23, 127, true, Specials::ieee},
    {Format::f64, "f64", 8, 11, 52, 1023, true, Specials::ieee},
    {Format::e4m3fn, "e4m3fn", 1, 4, 3, 7, true, Specials::nan_all_ones},
    {Format::e4m3fnuz, "e4m3fnuz", 1, 4, 3, 8, true, Specials::nan_negative_zero},
    {Format::e5m2, "e5m2", 1, 5, 2, 15, true, Specials::ieee},
    {Format::e8m0, "e8m0", 1, 8, 0, 127, false, Specials::nan_all_ones},
    {Format::e2m1x2, "e2m1x2", 1, 2, 1, 1, true, Specials::none},
    {Format::i32, "i32", 4, 0, 0, 0, true, Specials::integer},
    {Format::i64, "i64", 8, 0, 0, 0, true, Specials::integer},
    {Format::u8, "u8", 1, 0, 0, 0, false, Specials::integer},
    {Format::boolean, "bool", 1, 0, 0, 0, false, Specials::integer},
    {Format::i8, "i8", 1, 0, 0, 0, true, Specials::integer},
    {Format::u4x2, "u4x2", 1, 0, 0, 0, false, Specials::integer},
}};

constexpr std::array<std::pair<std::string_view, Format>, 24> synonyms{{
    {"bfloat16", Format::bf16},
    {"float16", Format::f16},
    {"half", Format::f16},
    {"fp16", Format::f16},
    {"float32", Format::f32},
    {"float", Format::f32},
    {"fp32", Format::f32},
    {"float64", Format::f64},
    {"double", Format::f64},
    {"float8_e4m3fn", Format::e4m3fn},
    {"f8_e4m3", Format::e4m3fn},
    {"float8_e4m3fnuz", Format::e4m3fnuz},
    {"f8_e4m3fnuz", Format::e4m3fnuz},
    {"float8_e5m2", Format::e5m2},
    {"f8_e5m2", Format::e5m2},
    {"float8_e8m0fnu", Format::e8m0},
    {"f8_e8m0", Format::e8m0},
    {"float4_e2m1fn_x2", Format::e2m1x2},
    {"int8", Format::i8},
    {"int32", Format::i32},
    {"int64", Format::i64},
    {"long", Format::i64},
    {"uint8", Format::u8},
    {"bool_", Format::boolean},
}};

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

std::uint64_t sign_bit(const FormatInfo& f) { return std::uint64_t{1} << (f.exponent_bits + f.mantissa_bits); }

// e8m0, the one unsigned float, has no zero and no subnormals: its lowest exponent field is an ordinary one.
int lowest_exponent(const FormatInfo& f) { return (f.is_signed ? 1 : 0) - f.bias; }

std::uint64_t largest_code(const FormatInfo& f) {
  if (f.format == Format::boolean) return 1;
  if (f.format == Format::u4x2) return 15;
  if (f.specials == Specials::integer) return ~std::uint64_t{0} >> (64 - 8 * f.bytes + (f.is_signed ? 1 : 0));
  const std::uint64_t ones = sign_bit(f) - 1;
  if (f.specials == Specials::ieee) return ones - (std::uint64_t{1} << f.mantissa_bits);
  return f.specials == Specials::nan_all_ones ? ones - 1 : ones;
}

std::uint64_t nan_code(const FormatInfo& f) {
  return f.specials == Specials::nan_negative_zero ? sign_bit(f) : sign_bit(f) - 1;
}

// Magnitude codes are ordered like their values, so rounding is a shift of the double's significand, and a carry out
// of the mantissa moves to the next exponent by itself.
std::uint64_t magnitude_code(const FormatInfo& f, double magnitude, Rounding rounding) {
  const auto bits = std::bit_cast<std::uint64_t>(magnitude);
  const int exponent = static_cast<int>(bits >> 52) - 1023;
  const int lowest = lowest_exponent(f);
  if (!f.is_signed && exponent < lowest) return 0;
  const int shift = 52 - f.mantissa_bits + std::max(0, lowest - exponent);
  if (shift > 54) return 0;
  const std::uint64_t significand = (bits & ((std::uint64_t{1} << 52) - 1)) | std::uint64_t{1} << 52;
  const std::uint64_t binade = static_cast<std::uint64_t>(std::max(0, exponent - lowest)) << f.mantissa_bits;
  const std::uint64_t below = binade + (significand >> shift) - (f.is_signed ? 0 : 1);
  if (rounding == Rounding::toward_zero) return below;
  const std::uint64_t half = std::uint64_t{1} << (shift - 1);
  const std::uint64_t tie_goes_up = rounding == Rounding::ties_away ? 1 : below & 1;
  return below + ((significand & (2 * half - 1)) + tie_goes_up > half ? 1 : 0);
}

// Internal, since an exported function of a position-independent library is never inlined.
std::uint64_t code_of(Format format, double value, Rounding rounding) {
  const FormatInfo& f = formats[static_cast<std::size_t>(format)];
  if (format == Format::i32) return static_cast<std::uint32_t>(std::llround(value));
  if (format == Format::i8) return static_cast<std::uint8_t>(std::llround(value));
  if (f.specials == Specials::integer) return static_cast<std::uint64_t>(std::llround(value));
  if (format == Format::f64) return std::bit_cast<std::uint64_t>(value);
  if (std::isnan(value) || (!f.is_signed && value < 0)) return nan_code(f);
  std::uint64_t code = magnitude_code(f, std::abs(value), rounding);
  if (code > largest_code(f)) {
    const bool saturates = f.specials == Specials::none || (rounding == Rounding::toward_zero && std::isfinite(value));
    if (!saturates && f.specials != Specials::ieee) return nan_code(f);
    code = largest_code(f) + (saturates ? 0 : 1);
  }
  const bool has_sign = f.is_signed && (code != 0 || f.specials != Specials::nan_negative_zero);
  return code | (has_sign ? sign_bit(f) * static_cast<std::uint64_t>(std::signbit(value)) : 0);
}

std::int64_t ordinal(const FormatInfo& f, std::uint64_t bits) {
  if (f.format == Format::i32) return static_cast<std::int32_t>(bits);
  if (f.format == Format::i8) return static_cast<std::int64_t>((bits & 0xFF) ^ 0x80) - 0x80;
  if (f.format == Format::u4x2) return static_cast<std::int64_t>(bits & 15);
  if (f.specials == Specials::integer) return static_cast<std::int64_t>(bits);
  const auto magnitude = static_cast<std::int64_t>(bits & (sign_bit(f) - 1));
  return (bits & sign_bit(f)) != 0 ? -magnitude : magnitude;
}

}  // namespace

std::span<const FormatInfo> all_formats() { return formats; }
const FormatInfo& info(Format format) { return formats[static_cast<std::size_t>(format)]; }

std::optional<Format> parse_format(std::string_view text) {
  const std::string word = lower_case(text.substr(text.rfind('.') + 1));
  for (const FormatInfo& f : formats) {
    if (f.name == word) return f.format;
  }
  for (const auto& [synonym, format] : synonyms) {
    if (synonym == word) return format;
  }
  return std::nullopt;
}

double largest_finite(Format format) { return decode(format, largest_code(info(format))); }
double smallest_normal(Format format) { return std::ldexp(1.0, lowest_exponent(info(format))); }

double ulp(Format format, double value) {
  const FormatInfo& f = info(format);
  if (f.specials == Specials::integer) return 1;
  const double magnitude = std::fmin(std::fmax(std::abs(value), smallest_normal(format)), largest_finite(format));
  return std::ldexp(1.0, std::ilogb(magnitude) - f.mantissa_bits);
}

double decode(Format format, std::uint64_t bits) {
  const FormatInfo& f = info(format);
  if (f.specials == Specials::integer) return static_cast<double>(ordinal(f, bits));
  if (format == Format::f64) return std::bit_cast<double>(bits);
  const std::uint64_t code = bits & (sign_bit(f) - 1);
  const double sign = f.is_signed && (bits & sign_bit(f)) != 0 ? -1 : 1;
  if (f.specials == Specials::nan_negative_zero && bits == sign_bit(f)) return not_a_number;
  if (code > largest_code(f)) {
    return f.specials == Specials::ieee && code == largest_code(f) + 1 ? sign * HUGE_VAL : not_a_number;
  }
  const auto field = static_cast<int>(code >> f.mantissa_bits);
  const std::uint64_t one = std::uint64_t{1} << f.mantissa_bits;
  const std::uint64_t significand = (code & (one - 1)) + (field == 0 && f.is_signed ? 0 : one);
  const int exponent = std::max(field - f.bias, lowest_exponent(f)) - f.mantissa_bits;
  return sign * static_cast<double>(significand) *
         std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

std::uint64_t encode(Format format, double value, Rounding rounding) { return code_of(format, value, rounding); }

void encode_all(Format format, std::span<const double> values, std::byte* destination) {
  // With the format known at compile time, the table lookups fold away.
  const auto store_as = [&](auto known, auto word) __attribute__((flatten)) {
    for (const double value : values) {
      word = static_cast<decltype(word)>(code_of(known, value, Rounding::nearest_even));
      std::memcpy(destination, &word, sizeof word);
      destination += sizeof word;
    }
  };
  if (format == Format::bf16) return store_as(std::integral_constant<Format, Format::bf16>(), std::uint16_t{});
  if (format == Format::f16) return store_as(std::integral_constant<Format, Format::f16>(), std::uint16_t{});
  if (format == Format::f32) return store_as(std::integral_constant<Format, Format::f32>(), std::uint32_t{});
  if (info(format).bytes == 1) return store_as(format, std::uint8_t{});
  return info(format).bytes == 4 ? store_as(format, std::uint32_t{}) : store_as(format, std::uint64_t{});
}

std::optional<std::uint64_t> ulp_distance(Format format, std::uint64_t left, std::uint64_t right) {
  const bool left_nan = std::isnan(decode(format, left));
  if (left_nan != std::isnan(decode(format, right))) return std::nullopt;
  if (left_nan) return 0;
  const std::int64_t first = ordinal(info(format), left);
  const std::int64_t second = ordinal(info(format), right);
  return static_cast<std::uint64_t>(std::max(first, second)) - static_cast<std::uint64_t>(std::min(first, second));
}

}  // namespace radiance
