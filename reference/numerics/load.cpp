// Decoding operands into tiles.
#include "load.hpp"

#include <array>
#include <cstring>

#include "lookahead.hpp"
#include "loops.hpp"

namespace radiance {
namespace {

using namespace numerics;

struct Bf16 {
  using Bits = std::uint16_t;
  static constexpr std::uint32_t magnitude_mask = 0x7FFF;
  static constexpr std::uint32_t first_normal = 0x80;
  static float widen(std::uint32_t bits) { return std::bit_cast<float>(bits << 16); }
};

struct F16 {
  using Bits = std::uint16_t;
  static constexpr std::uint32_t magnitude_mask = 0x7FFF;
  static constexpr std::uint32_t first_normal = 0x400;
  static float widen(std::uint32_t bits) {
    const std::uint32_t magnitude = bits & magnitude_mask;
    const std::uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7C00 ? 224U << 23 : 112U << 23);
    const float subnormal = static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F;
    const std::uint32_t widened = magnitude < first_normal ? std::bit_cast<std::uint32_t>(subnormal) : rebiased;
    return std::bit_cast<float>(widened | (bits & 0x8000) << 16);
  }
};

struct F32 {
  using Bits = std::uint32_t;
  static constexpr std::uint32_t magnitude_mask = 0x7FFFFFFF;
  static constexpr std::uint32_t first_normal = 0x800000;
  static float widen(std::uint32_t bits) { return std::bit_cast<float>(bits); }
};

// Returns whether any value is subnormal.
template <class Codec>
bool decode_tile(const Tile& tile, double* destination) {
  using Bits = typename Codec::Bits;
  std::uint32_t lowest = ~0U;  // Of the magnitudes less one, so that zero wraps out of the way.
  const auto decode_row = [&](const std::byte* source, auto stride, double* __restrict to) {
    std::uint32_t row_lowest = lowest;
    for (Index column = 0; column < tile.columns; ++column) {
      Bits bits;
      std::memcpy(&bits, source + column * stride, sizeof bits);
      to[column] = Codec::widen(bits);
      row_lowest = std::min(row_lowest, (bits & Codec::magnitude_mask) - 1);
    }
    lowest = row_lowest;
  };
  // A tile's rows are short and far apart, which defeats the processor's own prefetching.
  const Index row_bytes = tile.columns * static_cast<Index>(sizeof(Bits));
  const Index ahead = tile.rows > 1 && row_bytes >= cache_line ? ceil_div(4096, row_bytes) * tile.row_stride : 0;
  for (Index row = 0; row < tile.rows; ++row, destination += tile.columns) {
    if (tile.column_stride == sizeof(Bits)) {
      const std::uintptr_t later = reinterpret_cast<std::uintptr_t>(tile.address(row, 0)) + ahead;
      for (Index i = 0; ahead != 0 && i < row_bytes + cache_line; i += cache_line)
        __builtin_prefetch(reinterpret_cast<const void*>(later + i));
      decode_row(tile.address(row, 0), std::integral_constant<Index, sizeof(Bits)>(), destination);
    } else {
      decode_row(tile.address(row, 0), tile.column_stride, destination);
    }
  }
  return lowest < Codec::first_normal - 1;
}

void decode_bytes(const Tile& tile, double* destination) {
  static const auto tables = [] {
    std::vector<std::array<double, 256>> result(all_formats().size());
    for (const FormatInfo& f : all_formats()) {
      for (std::size_t code = 0; code < 256; ++code)
        result[static_cast<std::size_t>(f.format)][code] = decode(f.format, code);
    }
    return result;
  }();
  const auto& table = tables[static_cast<std::size_t>(tile.format)];
  for (Index row = 0; row < tile.rows; ++row, destination += tile.columns) {
#pragma GCC unroll 8
    for (Index column = 0; column < tile.columns; ++column)
      destination[column] = table[static_cast<std::size_t>(*tile.address(row, column))];
  }
}

template <class Word>
void decode_words(const Tile& tile, double* destination) {
  for (Index row = 0; row < tile.rows; ++row) {
    for (Index column = 0; column < tile.columns; ++column) {
      Word word;
      std::memcpy(&word, tile.address(row, column), sizeof word);
      *destination++ = static_cast<double>(word);
    }
  }
}

}  // namespace

void numerics::load_f32(const Tile& tile, const Dense<float>& destination) {
  const auto decode_rows = [&]<class Codec>(Codec, auto stride) {
    for (Index row = 0; row < tile.rows; ++row) {
      const std::byte* const source = tile.address(row, 0);
      float* __restrict const to = destination[row];
      const Index columns = tile.columns;
      for (Index column = 0; column < columns; ++column) {
        std::uint16_t bits;
        std::memcpy(&bits, source + column * stride, sizeof bits);
        to[column] = Codec::widen(bits);
      }
      if (columns < destination.columns) std::fill(to + columns, to + destination.columns, 0.0F);
    }
  };
  const auto decode_as = [&](auto codec) {
    if (tile.column_stride == 2) return decode_rows(codec, std::integral_constant<Index, 2>());
    decode_rows(codec, tile.column_stride);
  };
  tile.format == Format::bf16 ? decode_as(Bf16()) : decode_as(F16());
}

// Ordinary data gives 0 after a glance, since values that span more than 14 bits leave no room for an exact sum of
// products.
double common_grain(const Balls& balls) {
  constexpr Index lanes = width<double>;
  constexpr Index glance = 64;
  using Doubles = Lanes<double>;
  using Bits = Lanes<std::uint64_t>;
  Doubles grains = Doubles{} + f32_max;
  Doubles peaks{};
  double grain = f32_max;
  for (Index begin = 0; begin < balls.size(); begin += glance) {
    for (Index i = begin, end = std::min(begin + glance, balls.size()); i < end; i += lanes) {
      Doubles sizes{};
      if (i + lanes <= end) {
        sizes = magnitude(load_lanes<double>(balls.mid + i));
      } else {
        for (Index lane = 0; i + lane < end; ++lane) sizes[lane] = std::abs(balls.mid[i + lane]);
      }
      const auto bits = std::bit_cast<Bits>(sizes);
      const Doubles lowest_bits = bits << 12 == 0 ? sizes : sizes - std::bit_cast<Doubles>(bits & (bits - 1));
      grains = smaller(sizes == 0 ? grains : lowest_bits, grains);
      peaks = larger(sizes, peaks);
    }
    grain = -highest(-grains);
    if (highest(peaks) > 0x1p14 * grain) return 0;
  }
  return grain;
}

Balls load(const Tile& tile, bool flush_f16) {
  Balls result = Balls::allocate(tile.rows, tile.columns, 1);
  bool has_subnormals = false;
  if (tile.format == Format::bf16) {
    has_subnormals = decode_tile<Bf16>(tile, result.mid);
  } else if (tile.format == Format::f16) {
    has_subnormals = decode_tile<F16>(tile, result.mid);
  } else if (tile.format == Format::f32) {
    has_subnormals = decode_tile<F32>(tile, result.mid);
  } else if (tile.format == Format::f64) {
    decode_words<double>(tile, result.mid);
  } else if (tile.format == Format::i32) {
    decode_words<std::int32_t>(tile, result.mid);
  } else if (tile.format == Format::i64) {
    decode_words<std::int64_t>(tile, result.mid);
  } else {
    decode_bytes(tile, result.mid);
  }
  if (!has_subnormals) {
    result.grain = common_grain(result);
    return result;
  }
  const double floor = smallest_normal(tile.format);
  if (tile.format != Format::f16 || flush_f16) {
    result = map(result, [floor](Ball x) { return Ball{x.mid, std::abs(x.mid) < floor ? std::abs(x.mid) : 0}; });
  }
  result.subnormal_floor = floor;
  return result;
}

}  // namespace radiance
