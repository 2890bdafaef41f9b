// The statistics of rounding noise, for the envelope.
#pragma once

#include <vector>

#include "ball.hpp"
#include "radiance/core/random.hpp"
#include "radiance/reference/envelope.hpp"

namespace radiance::numerics {

/// The mean square error of narrowing a value.
class RoundingNoise {
 public:
  static RoundingNoise nearest(Format format) { return {Rounder(Narrow{format}), 1.0 / 12, 0}; }
  /// Truncation has four times the mean square of rounding, and TF32 cuts both factors of a product.
  static RoundingNoise tf32() { return {Rounder(10, flushed, f32_max, Rounding::toward_zero), 2.0 / 3, 0.5}; }

  /// A value below the subnormals loses itself and no more. Of one near overflow nothing is known, since a kernel
  /// also holds sums of a few such values.
  double operator()(double value) const {
    const double step = rounder_.ulp(value);
    return larger(smaller(value * value, share_ * step * step),
                  std::abs(value) < rounder_.largest() / 4 ? 0 : infinity);
  }
  /// Of a subnormal value.
  double underflow() const { return share_ * rounder_.smallest() * rounder_.smallest(); }
  /// The error of narrowing a value that was first moved by `phase` ULPs. Over all phases it has the mean square above,
  /// and values that would round alike get the same error. Truncation's errors share a sign as well.
  double error(double value, double phase) const {
    const double step = rounder_.ulp(value);
    const double steps = value * reciprocal_of_power(step) + phase;
    const double lost =
        (std::nearbyint(steps) - steps) * step * std::sqrt(12 * share_) - bias_ * std::copysign(step, value);
    return larger(smaller(lost, std::abs(value)), -std::abs(value));
  }
  /// Relative to the value's square. Over a binade, (ULP / value)^2 averages 0.54 of its largest.
  double relative() const { return 0.54 * share_ * rounder_.ulp(1) * rounder_.ulp(1); }

 private:
  RoundingNoise(Rounder rounder, double share, double bias) : rounder_(rounder), share_(share), bias_(bias) {}

  Rounder rounder_;
  double share_;
  double bias_;  // The mean loss, in ULPs.
};

/// The sum of term(i).
template <class Term>
double total(Index count, Term term) {
  double sum = 0;
  for (Index i = 0; i < count; ++i) sum += term(i);
  return sum;
}

/// `count` standard normal values, at most 1024.
const double* normals(Random& random, Index count);

/// Tells how steady a sum of squared errors is, from the rows that make it up.
class Steadiness {
 public:
  explicit Steadiness(Index probes) : probe_energy_(probes) {}

  /// `probed` are samples of the row's propagated error, and `local` the variance of the rest. Rows with the same
  /// `identity` may round alike. Returns the row's variance.
  double add_row(const double* probed, double local, double identity);
  /// `coefficient_share` of the variance so far added came from rounded coefficients; the rest is independent across
  /// `spread` columns.
  void weigh(double coefficient_share, double spread);
  void merge(const Steadiness& other);
  Noise noise() const;

 private:
  std::vector<double> probe_energy_;
  std::vector<std::pair<double, double>> locals_;  // Each row's identity and local variance.
  double variance_ = 0;
  double cross_ = 0;
  double weighted_factor_ = 0;
};

}  // namespace radiance::numerics
