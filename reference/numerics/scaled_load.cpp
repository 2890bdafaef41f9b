#include "scaled_load.hpp"

#include "load.hpp"

namespace radiance::numerics {

ScaledLoader::ScaledLoader(const ScaledTile& tile)
    : tile_(tile),
      format_(tile.codes.format),
      per_byte_(is_packed(format_) ? 2 : 1),
      sign_bit_(is_packed(format_) ? 3 : 7) {
  if (!is_float(format_) || info(format_).bytes != 1) return;
  const std::int32_t sign = 1 << sign_bit_;
  for (largest_code_ = sign - 1; !std::isfinite(decode(format_, largest_code_));) --largest_code_;
  if (std::isnan(decode(format_, sign))) lone_nan_ = sign;
  mantissa_bits_ = info(format_).mantissa_bits;
  rebias_ = std::bit_cast<std::int32_t>(static_cast<float>(smallest_normal(format_))) - (1 << 23);
  smallest_ = static_cast<float>(decode(format_, 1));
}

bool ScaledLoader::is_fit() const {
  if (tile_.scales.rows == 0) return is_16_bit(format_);
  const auto [least, most] = tile_.narrowed == Format::f16 ? std::pair(0x1p-14, 0x1p7) : std::pair(0x1p-40, 0x1p40);
  const auto is_ordinary = [&](double scale) {
    return scale == 0 || (std::abs(scale) >= least && std::abs(scale) <= most);
  };
  return info(format_).bytes == 1 && format_ != Format::e8m0 && tile_.codes.column_stride == 1 &&
         (tile_.block % width<float> == 0 || tile_.block >= columns()) &&
         std::all_of(tile_.scales.mid, tile_.scales.mid + tile_.scales.size(), is_ordinary);
}

void ScaledLoader::decode_row(const std::uint8_t* __restrict codes, Index count, float* __restrict to) const {
  if (format_ == Format::i8)
    return static_cast<void>(std::copy_n(reinterpret_cast<const std::int8_t*>(codes), count, to));
  if (!is_float(format_)) return static_cast<void>(std::copy_n(codes, count, to));
  const ScaledLoader own = *this;
  for (Index i = 0; i < count; ++i) {
    const std::int32_t code = codes[i];
    const std::int32_t size = code & ((1 << own.sign_bit_) - 1);
    const std::int32_t normal = (size << (23 - own.mantissa_bits_)) + own.rebias_;
    const std::int32_t bits = size >> own.mantissa_bits_ == 0
                                  ? std::bit_cast<std::int32_t>(static_cast<float>(size) * own.smallest_)
                                  : normal;
    const bool is_finite = (size <= own.largest_code_) & (code != own.lone_nan_);
    to[i] = std::bit_cast<float>(is_finite ? bits | code >> own.sign_bit_ << 31 : -1);
  }
}

void ScaledLoader::scale_row(Index row, Span columns, float* values) const {
  using Bits = Lanes<std::uint32_t>;
  const int dropped = tile_.narrowed ? 23 - info(*tile_.narrowed).mantissa_bits : 0;
  for (Index at = row * tile_.scales.columns + columns.begin / tile_.block, i = 0,
             end = tile_.block - columns.begin % tile_.block;
       i < columns.count; ++at, end += tile_.block) {
    const auto scale = static_cast<float>(tile_.scales.mid[at]);
    const auto zero = static_cast<float>(tile_.zeros.rows > 0 ? tile_.zeros.mid[at] : 0);
    for (; i < std::min(end, columns.count); i += width<float>) {
      auto bits = std::bit_cast<Bits>((load_lanes<float>(values + i) - zero) * scale);
      if (dropped > 0) bits = (bits + ((1U << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped << dropped;
      store_lanes(values + i, bits);
    }
  }
}

void ScaledLoader::load(Span rows, Span columns, const Dense<float>& destination) const {
  const Tile bytes = codes(rows, columns);
  if (tile_.scales.rows == 0) return load_f32(bytes, destination);
  std::uint8_t nibbles[512];
  for (Index row = 0; row < rows.count; ++row) {
    const auto* const from = reinterpret_cast<const std::uint8_t*>(bytes.address(row, 0));
    for (Index i = 0, count = per_byte_ == 2 ? bytes.columns : 0; i < count; ++i) {
      nibbles[2 * i] = from[i] & 15;
      nibbles[2 * i + 1] = from[i] >> 4;
    }
    float* const to = destination[row];
    decode_row(per_byte_ == 2 ? nibbles : from, columns.count, to);
    scale_row(rows.begin + row, columns, to);
    std::fill(to + columns.count, to + destination.columns, 0.0F);
  }
}

}  // namespace radiance::numerics
