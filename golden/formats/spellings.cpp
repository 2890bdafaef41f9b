// Decides which format a stored tensor means, and converts it without changing any value.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "container.hpp"
#include "radiance/core/error.hpp"

namespace radiance::golden {
namespace {

using enum StoredType::Kind;

std::string describe(const StoredType& type) {
  if (type.kind == real) return std::string(name(type.format));
  if (type.kind == boolean) return "bool";
  if (type.kind == opaque) return fmt::format("{}-byte opaque", type.bytes);
  return fmt::format("{}int{}", type.kind == unsigned_integer ? "u" : "", 8 * type.bytes);
}

// The operands that describe a batch have the same names in every op, and never hold the bits of a float.
bool holds_indices(std::string_view key) {
  return std::ranges::any_of(std::array{"cu_seqlens", "slot", "num_accepted", "has_initial_state"},
                             [&](const char* ending) { return key.ends_with(ending); });
}

std::optional<Format> declared_format(std::string_view dtype, const std::string& key) {
  // Takes "<class 'numpy.float32'>" and padded strings too.
  const std::vector<std::string> words = split(lower_case(dtype), " .'<>");
  if (words.empty()) return std::nullopt;
  if (const std::optional<Format> format = parse_format(words.back())) return format;
  // These repeat what the stored type says.
  if (contains({"int16", "uint16", "uint32", "uint64", "i16", "u16", "u32", "u64"}, words.back())) {
    return std::nullopt;
  }
  std::vector<std::string> names;
  for (const FormatInfo& format : all_formats()) names.emplace_back(format.name);
  throw InputError(fmt::format("{} has the unknown dtype '{}'; the dtypes are {}", key, dtype, join(names, " ")));
}

Format implied_format(const StoredType& type, const std::string& key) {
  if (type.kind == real) return type.format;
  if (type.kind == boolean) return Format::boolean;
  // NumPy has every other 16-bit type, so only bf16 is saved as two opaque bytes.
  if (type.kind == opaque && type.bytes == 2) return Format::bf16;
  if (type.bytes == 1) return type.kind == signed_integer ? Format::i8 : Format::u8;
  if (type.kind == opaque || (type.bytes == 2 && !holds_indices(key))) {
    throw InputError(
        fmt::format("{} is ambiguous: it is stored as {} with no dtype, so its bits could be {}. Give it a dtype "
                    "attribute, or append one as in FILE:KEY:bf16",
                    key, describe(type), type.bytes == 2 ? "bf16 or f16" : "a float or an integer"));
  }
  return type.bytes == 8 || (type.bytes == 4 && type.kind == unsigned_integer) ? Format::i64 : Format::i32;
}

bool holds_the_bits(const StoredType& type, Format format) {
  if (type.kind == real) return type.format == format;
  if (type.bytes != info(format).bytes) return false;
  return is_float(format) || type.kind == opaque || type.bytes == 1 || type.kind == signed_integer;
}

// A float of the same width could hold either the values or the bits.
bool holds_the_values(const StoredType& type, Format format) {
  if (is_packed(format)) return false;
  if (!is_float(format)) return type.kind != opaque;
  return type.kind == real && type.bytes != info(format).bytes;
}

std::uint64_t element_bits(const StoredTensor& stored, Index position) {
  const Index width = stored.type.bytes;
  const std::uint64_t bits = load_bits(stored.data.data + position * width, width);
  return stored.type.big_endian ? __builtin_bswap64(bits) >> (64 - 8 * width) : bits;
}

std::optional<std::uint64_t> exact_code(const StoredType& type, std::uint64_t bits, Format format) {
  // The common case, and the one where a NaN keeps its payload.
  if (type.kind == real && type.format == Format::f32 && format == Format::bf16 && (bits & 0xFFFF) == 0) {
    return bits >> 16;
  }
  const auto shift = static_cast<int>(64 - 8 * type.bytes);
  Index whole = type.kind == signed_integer ? static_cast<Index>(bits << shift) >> shift : static_cast<Index>(bits);
  if (type.kind == real) {
    const double value = decode(type.format, bits);
    if (is_float(format)) {
      const std::uint64_t code = encode(format, value);
      const double rounded = decode(format, code);
      return rounded == value || (std::isnan(rounded) && std::isnan(value)) ? std::optional(code) : std::nullopt;
    }
    if (value != std::trunc(value) || std::abs(value) > 0x1p62) return std::nullopt;
    whole = static_cast<Index>(value);
  }
  if (format == Format::boolean) return whole != 0 ? 1 : 0;
  const bool fits = format == Format::i64   ? type.kind != unsigned_integer || whole >= 0
                    : format == Format::i32 ? std::in_range<std::int32_t>(whole)
                    : format == Format::i8  ? std::in_range<std::int8_t>(whole)
                                            : std::in_range<std::uint8_t>(whole);
  return fits ? std::optional(static_cast<std::uint64_t>(whole)) : std::nullopt;
}

Tensor converted(const StoredTensor& stored, const std::string& key, Format format) {
  const bool keeps_bits = holds_the_bits(stored.type, format);
  if (!keeps_bits && !holds_the_values(stored.type, format)) {
    throw InputError(fmt::format(
        "{0} has the dtype {1}, but is stored as {2}. Store the bits of {1} as uint{3}, or its values as a wider float",
        key, name(format), describe(stored.type), 8 * info(format).bytes));
  }
  if (keeps_bits && !stored.type.big_endian) {
    return {format, stored.shape, dense_strides(stored.shape), stored.data.data, stored.data.owner};
  }
  Tensor tensor = Tensor::allocate(format, stored.shape);
  for (Index i = 0, count = tensor.size(), width = tensor.element_bytes(); i < count; ++i) {
    const std::uint64_t bits = element_bits(stored, i);
    const std::optional<std::uint64_t> code = keeps_bits ? bits : exact_code(stored.type, bits, format);
    if (!code) {
      throw InputError(fmt::format("{0} has the dtype {1}, but element {2} of the stored {3} is not exact in {1}", key,
                                   name(format), i, describe(stored.type)));
    }
    store_bits(tensor.data + i * width, width, *code);
  }
  return tensor;
}

}  // namespace

StoredType StoredType::of(Format format) {
  const Kind integer = info(format).is_signed ? signed_integer : unsigned_integer;
  return {is_float(format) ? real : format == Format::boolean ? boolean : integer, info(format).bytes, format};
}

Tensor to_tensor(const StoredTensor& stored, const std::string& name, std::string_view dtype) {
  const Index width = stored.type.bytes;
  if (width > 8 || !std::has_single_bit(static_cast<std::uint64_t>(width))) {
    throw InputError(fmt::format("{} has elements of {} bytes, which no dtype has", name, width));
  }
  if (const std::uint64_t bytes = checked_bytes(stored.shape, width, name); bytes != stored.data.size) {
    throw InputError(fmt::format("it is truncated or damaged: {} is {} {}, which takes {} bytes, but it has {}", name,
                                 describe(stored.type), to_string(stored.shape), bytes, stored.data.size));
  }
  const std::optional<Format> declared = declared_format(dtype, name);
  Tensor tensor = converted(stored, name, declared ? *declared : implied_format(stored.type, name));
  if (!stored.fortran_order) return tensor;
  tensor.strides = dense_strides({stored.shape.rbegin(), stored.shape.rend()});
  std::ranges::reverse(tensor.strides);
  return tensor.clone();
}

}  // namespace radiance::golden
