// Linear algebra on midpoints and magnitudes.
#pragma once

#include "dense.hpp"

namespace radiance::numerics {

/// A factor of a `BoundProduct`: of each ball, an upper bound on its magnitude plus `of_radius` times its radius.
struct Magnitudes {
  const Balls& balls;
  double of_radius = 0;
};

/// An upper bound on a product of magnitudes, good to 0.01%. It is infinite where f32 overflows.
class BoundProduct {
 public:
  BoundProduct(Magnitudes left, Magnitudes right, Transpose which = Transpose::neither, Write write = Write::replace);

  /// A function from a cell's number to its bound.
  auto cells() const {
    return [sums = sums_.data, factor = factor_, addend = addend_](Index i) { return sums[i] * factor + addend; };
  }
  Balls balls() const;

 private:
  Dense<float> sums_;
  double factor_;
  double addend_;
};

/// The radii, as midpoints.
Balls radii(const Balls& balls);
/// A matrix with no gaps between its rows, as midpoints.
Balls as_balls(const Dense<double>& matrix);

/// left * transpose(right), and an upper bound on the same product of their magnitudes.
std::pair<Balls, Balls> dots_with_magnitudes(const Balls& left, const Balls& right);

/// The inverse of I + A from the cells of A below its diagonal.
Dense<double> invert_unit_lower(const Dense<double>& strictly_lower);

void exp_in_place(std::span<double> values);
void log_in_place(std::span<double> values);

}  // namespace radiance::numerics
