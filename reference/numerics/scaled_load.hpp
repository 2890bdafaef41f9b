#pragma once

#include "dense.hpp"
#include "radiance/reference/scaled_tile.hpp"

namespace radiance::numerics {

/// Decodes a ScaledTile to f32, with two roundings at most.
class ScaledLoader {
 public:
  explicit ScaledLoader(const ScaledTile& tile);

  /// Whether it knows the format and the blocks, and no value can leave the normal range.
  bool is_fit() const;
  Index columns() const { return tile_.codes.columns * per_byte_; }
  Tile codes(Span rows, Span columns) const {
    return part(tile_.codes, rows, {columns.begin / per_byte_, columns.count / per_byte_});
  }
  /// At most 512 columns, from the start of a vector. The rows of `destination` are whole vectors, padded with zeros.
  void load(Span rows, Span columns, const Dense<float>& destination) const;

 private:
  void decode_row(const std::uint8_t* codes, Index count, float* to) const;
  void scale_row(Index row, Span columns, float* values) const;

  const ScaledTile& tile_;
  Format format_;
  Index per_byte_;
  // Of a small float.
  std::int32_t sign_bit_;
  std::int32_t largest_code_ = 0;
  std::int32_t lone_nan_ = -1;
  std::int32_t mantissa_bits_ = 0;
  std::int32_t rebias_ = 0;
  float smallest_ = 0;
};

}  // namespace radiance::numerics
