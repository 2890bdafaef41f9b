// The statistics of rounding noise, for the envelope.
#pragma once

#include <vector>

#include "ball.hpp"
#include "radiance/core/random.hpp"
#include "radiance/reference/envelope.hpp"

namespace radiance::numerics {

/// The mean square error of narrowing a value, worked out in T.
template <class T>
class RoundingNoise {
 public:
  static RoundingNoise nearest(Format format) { return {info(format).mantissa_bits, format, 1.0 / 12, 0}; }
  /// Truncation has four times the mean square of rounding, and TF32 cuts both factors of a product.
  static RoundingNoise tf32() { return {10, Format::f32, 2.0 / 3, 0.5}; }

  /// A value below the subnormals loses itself and no more. Of one near overflow nothing is known, since a kernel
  /// also holds sums of a few such values.
  T operator()(T value) const {
    const T square = value * value;
    const T variance = binade(value) * binade(value) * unit_variance_;
    return square < safe_square_ ? std::min(square, variance) : std::numeric_limits<T>::infinity();
  }
  /// Of a subnormal value.
  double underflow() const { return double{unit_variance_} * lowest_binade_ * lowest_binade_; }
  /// The error of narrowing a value that was first moved by `phase` ULPs. Over all phases it has the mean square above,
  /// and values that would round alike get the same error. Truncation's errors share a sign as well.
  T error(T value, T phase) const {
    const T step = binade(value) * precision_;
    const T steps = value / binade(value) * codes_per_binade_ + phase;
    const T lost = (std::nearbyint(steps) - steps) * step * stretch_ - bias_ * std::copysign(step, value);
    return std::max(std::min(lost, std::abs(value)), -std::abs(value));
  }
  /// Relative to the value's square. Over a binade, (ULP / value)^2 averages 0.54 of its largest.
  T relative() const { return static_cast<T>(0.54) * unit_variance_; }

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

  RoundingNoise(int mantissa_bits, Format range, double share, T bias)
      : precision_(std::ldexp(T{1}, -mantissa_bits)),
        codes_per_binade_(1 / precision_),
        unit_variance_(static_cast<T>(share) * precision_ * precision_),
        lowest_binade_(static_cast<T>(smallest_normal(range))),
        safe_square_(static_cast<T>(smaller(std::pow(largest_finite(range) / 4, 2), std::numeric_limits<T>::max()))),
        stretch_(static_cast<T>(std::sqrt(12 * share))),
        bias_(bias) {}

  T binade(T value) const {
    const Bits power = std::bit_cast<Bits>(value) & std::bit_cast<Bits>(std::numeric_limits<T>::infinity());
    return std::bit_cast<T>(std::max(power, std::bit_cast<Bits>(lowest_binade_)));
  }

  T precision_;
  T codes_per_binade_;
  T unit_variance_;  // Of a value between 1 and 2.
  T lowest_binade_;
  T safe_square_;
  T stretch_;  // From an error that is uniform over one ULP.
  T bias_;     // The mean loss, in ULPs.
};

/// The sum of term(i).
template <class Term>
auto total(Index count, Term term) {
  decltype(term(0)) sum = 0;
  for (int i = 0, end = static_cast<int>(count); i < end; ++i) sum += term(i);
  return sum;
}

template <class T>
T squares(const T* values, Index count) {
  return total(count, [=](Index i) { return values[i] * values[i]; });
}

/// `count` standard normal values, at most 1024.
const double* normals(Random& random, Index count);

/// Tells how steady a sum of squared errors is, from the rows that make it up.
class Steadiness {
 public:
  explicit Steadiness(Index probes) : probe_energy_(probes) {}

  /// `probed` are samples of the row's propagated error, and `local` the variance of the rest. Rows with the same
  /// `identity` may round alike. Returns the row's variance. If that is not finite, the row is left out, so that
  /// the others are still judged together.
  template <class T>
  double add_row(const T* probed, double local, double identity);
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
