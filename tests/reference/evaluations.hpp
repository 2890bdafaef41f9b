// f32 evaluations of a dot product, written without the reference's arithmetic.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "radiance/core/format.hpp"
#include "radiance/core/random.hpp"

namespace radiance::test {

struct Term {
  float left;
  float right;
};

enum class Summation : std::uint8_t { sequential, fused, pairwise, truncating, hopper, ampere, rounding_down, count };

inline float toward_zero(double value) {
  const auto nearest = static_cast<float>(value);
  return std::abs(nearest) > std::abs(value) ? std::nextafter(nearest, 0.0F) : nearest;
}

// A matrix unit aligns a group of exact products and the accumulator to the largest, and cuts each to `bits`.
inline float matrix_unit(std::span<const Term> terms, std::size_t group, int bits, bool rounds_down) {
  float sum = 0;
  for (std::size_t begin = 0; begin < terms.size(); begin += group) {
    std::vector<double> parts{sum};
    for (const Term& term : terms.subspan(begin, std::min(group, terms.size() - begin)))
      parts.push_back(double{term.left} * term.right);
    double largest = 0x1p-140;
    for (const double part : parts) largest = std::max(largest, std::abs(part));
    const auto unit_at = [&](double magnitude, int kept) {
      return std::ldexp(1.0, std::ilogb(std::max(magnitude, 0x1p-140)) - kept);
    };
    // RDNA keeps two more bits below an accumulator that is the largest term.
    const double unit = unit_at(largest, rounds_down && largest == std::abs(sum) ? bits + 2 : bits);
    double total = 0;
    for (const double part : parts) total += unit * (rounds_down ? std::floor(part / unit) : std::trunc(part / unit));
    sum = rounds_down ? static_cast<float>(total) : toward_zero(total);
  }
  return sum;
}

inline float dot(std::span<const Term> terms, Summation how) {
  if (how == Summation::hopper) return matrix_unit(terms, 16, 25, false);
  if (how == Summation::ampere) return matrix_unit(terms, 8, 24, false);
  if (how == Summation::rounding_down) return matrix_unit(terms, 4, 24, true);
  if (how == Summation::pairwise && terms.size() > 1) {
    return dot(terms.first(terms.size() / 2), how) + dot(terms.subspan(terms.size() / 2), how);
  }
  float sum = 0;
  for (const Term& term : terms) {
    if (how == Summation::fused) {
      sum = std::fma(term.left, term.right, sum);
    } else if (how == Summation::truncating) {
      sum = toward_zero(double{sum} + toward_zero(double{term.left} * term.right));
    } else {
      sum += term.left * term.right;
    }
  }
  return sum;
}

/// How the sums of the splits are joined.
struct Partials {
  Format format = Format::f32;
  bool in_place = false;  ///< Whether the running sum has that format too.
};

/// One way to evaluate every dot product of a call, as a kernel has.
struct Evaluation {
  Summation how;
  std::size_t splits;
  bool by_lane;  ///< Split s takes every splits-th term, not a contiguous part.
  bool shuffles;
  std::uint64_t seed;

  static Evaluation draw(std::uint64_t seed) {
    Random random(seed);
    return {static_cast<Summation>(random.between(0, static_cast<Index>(Summation::count) - 1)),
            random.pick<std::size_t>({1, 1, 1, 2, 8, 32}), random.chance(0.5), random.chance(0.3), seed};
  }

  float operator()(std::vector<Term> terms, Partials partials = {}) const {
    if (shuffles) Random(seed).shuffle(terms);
    std::vector<std::vector<Term>> parts(splits);
    for (std::size_t i = 0; i < terms.size(); ++i)
      parts[by_lane ? i % splits : i * splits / terms.size()].push_back(terms[i]);
    float sum = 0;
    for (const auto& part : parts) {
      sum += static_cast<float>(round_to(partials.format, dot(part, how)));
      if (partials.in_place) sum = static_cast<float>(round_to(partials.format, sum));
    }
    return sum;
  }
};

}  // namespace radiance::test
