#pragma once

#include "radiance/reference/enclosures.hpp"
#include "radiance/reference/frame.hpp"

namespace radiance {

/// An input of an elementwise formula.
struct Argument {
  /// One row per row of the output, and any further rows that the last of them needs. It may have one column.
  Argument(const Balls& balls, bool is_shared = false) : balls(balls), is_shared(is_shared) {}

  const Balls& balls;
  bool is_shared;
};
/// Rows that every row of the output uses, such as weights. There may be none.
inline Argument shared(const Balls& balls) { return {balls, true}; }

/// One formula, on either kind of tile.
struct TileFormula {
  std::function<Balls(std::span<const Balls>)> on_balls;
  std::function<Enclosures(std::span<const Enclosures>)> on_enclosures;
};

/// So many elements in a region repay the fixed cost of `expect_elementwise`.
inline constexpr Index elementwise_region = 1 << 14;
/// The rows of a region are taken a few at a time, so that every intermediate value stays in the first-level cache.
inline constexpr Index elements_at_once = 2048;

void expect_formula(Frame& frame, const Region& region, const TileFormula& formula,
                    std::span<const Argument> arguments);

/// As `frame.expect(region, formula(arguments...))`, where the formula takes Enclosures as well as Balls and keeps its
/// columns apart. The verdict is the same, but most 16-bit outputs are settled by their enclosures alone.
template <class Function, class... Arguments>
void expect_elementwise(Frame& frame, const Region& region, const Function& formula, const Arguments&... arguments) {
  const auto spread = [&]<std::size_t... I>(std::index_sequence<I...>) {
    return [&](auto tiles) { return formula(tiles[I]...); };
  }(std::index_sequence_for<Arguments...>());
  expect_formula(frame, region, {spread, spread}, std::array{Argument(arguments)...});
}

}  // namespace radiance
