// The Eigen kernels, on midpoints alone. They are slow to compile, so they are kept behind plain functions.
#pragma once

#include "radiance/reference/sums.hpp"

namespace radiance::numerics {

/// destination += left * right.
void add_product(const Balls& destination, const Balls& left, const Balls& right, Transpose which);
Balls product(const Balls& left, const Balls& right, Transpose which = Transpose::neither);
/// As add_product, but with the product in f32.
void add_rough_product(const Balls& destination, const Balls& left, const Balls& right, Transpose which);
/// Zeros in the shape of a product.
Balls zeros_for(const Balls& left, const Balls& right, Transpose which);

/// A factor of `bound_product`: of each ball, an upper bound on its magnitude plus `of_radius` times its radius.
struct Magnitudes {
  const Balls& balls;
  double of_radius = 0;
};
/// An upper bound on a product of magnitudes, good to 0.01%. It is infinite where f32 overflows.
Balls bound_product(Magnitudes left, Magnitudes right, Transpose which = Transpose::neither);
/// The radii, as midpoints.
Balls radii(const Balls& balls);

/// left * transpose(right), and an upper bound on the same product of their magnitudes.
std::pair<Balls, Balls> dots_with_magnitudes(const Balls& left, const Balls& right);

/// The inverse of I + A from the cells of A below its diagonal.
Balls invert_unit_lower(const Balls& strictly_lower);

void exp_in_place(const Balls& values);
void log_in_place(const Balls& values);

}  // namespace radiance::numerics
