// A factor of a product whose codes stand for values, block by block.
#pragma once

#include <functional>

#include "radiance/reference/screen.hpp"

namespace radiance {

/// Each value is (code - zero) * scale.
struct ScaledTile {
  Tile codes;
  Balls scales;                    ///< For each row and block. With no rows, the codes are 16-bit values.
  Balls zeros;                     ///< Likewise, or none.
  Index block = 0;                 ///< The values that share a scale.
  std::optional<Format> narrowed;  ///< What each value is then rounded to, with ties to even.
};

/// The f32 values of a quantised matrix, as an input of a graph.
struct Dequantised {
  std::function<Tensor(Span rows, Span columns)> values;
  std::function<ScaledTile(Span rows)> tile;  ///< Whole rows, for a first pass.
};

/// As for plain tiles.
std::optional<Screen> screen_rough_dots(const ScaledTile& left, const ScaledTile& right, const Balls& bias,
                                        const Balls& observed, Narrow to);

}  // namespace radiance
