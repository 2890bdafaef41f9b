#pragma once

#include "loops.hpp"

namespace radiance::numerics {

/// of_bound * (an upper bound on each magnitude) + of_radius * radius, as midpoints. A matrix unit aligns terms by
/// their exponent fields, so a subnormal counts as its format's smallest normal value.
inline Balls magnitudes(const Balls& balls, double of_bound = 1, double of_radius = 0) {
  Balls result = Balls::allocate(balls.rows, balls.columns, 1);
  const auto fill = [to = result.mid, count = balls.size()](auto cell) {
#pragma GCC ivdep
    for (Index i = 0; i < count; ++i) to[i] = cell(i);
  };
  if (balls.radius == nullptr && balls.subnormal_floor == 0) {
    fill([=, mid = balls.mid](Index i) { return of_bound * std::abs(mid[i]); });
  } else {
    fill([=, x = cells_of(balls), floor = balls.subnormal_floor](Index i) {
      const double bound = x[i].bound();
      return of_bound * (bound == 0 ? 0 : larger(floor, bound)) + of_radius * x.radius[i];
    });
  }
  return result;
}

/// The radii, as midpoints.
inline Balls radii(const Balls& balls) {
  Balls view = balls.midpoints();
  view.mid = balls.radius;
  return view;
}

}  // namespace radiance::numerics
