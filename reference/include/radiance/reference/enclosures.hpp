#pragma once

#include "radiance/reference/screen.hpp"

namespace radiance {

struct Block;

/// A matrix of f32 midpoints with radii. Each holds the whole ball that the same operations give on Balls, and costs a
/// small part as much. It is a few times as wide, but still far narrower than a 16-bit ULP. Copies share their storage.
struct Enclosures {
  Index rows = 0;
  Index columns = 0;
  Index pitch = 0;  ///< Rows are padded to whole vectors. A single column is repeated across its vector.
  float* mid = nullptr;
  /// If null, each radius is `relative` times the midpoint's magnitude plus `absolute`, and no ball passes `largest`.
  float* radius = nullptr;
  std::shared_ptr<double> storage;
  double relative = 0;
  double absolute = 0;
  double largest = 0;

  bool is_exact() const { return radius == nullptr && relative == 0 && absolute == 0; }
};

/// Balls without radii must be f32 values, as loaded ones are.
Enclosures enclose(const Balls& balls);
/// Of 16-bit values. The padding is zero.
Enclosures enclose(const Tile& tile);
/// The rows of a block of three axes, one matrix after the other. 16-bit values are padded with zeros here too.
Enclosures enclose(const Block& block, bool flush_f16);
/// So many rows, which take each of the given ones `times` in a row, and then start over.
Enclosures repeated(const Enclosures& values, Index rows, Index times);

// As for Balls.
Enclosures operator*(const Enclosures& left, const Enclosures& right);
Enclosures operator+(const Enclosures& left, const Enclosures& right);
Enclosures operator-(const Enclosures& left, const Enclosures& right);
Enclosures sigmoid(const Enclosures& values);
Enclosures silu(const Enclosures& values);
Enclosures narrow(const Enclosures& values, Narrow to);
Enclosures convolve(const Enclosures& window, const Enclosures& weights, const Enclosures& addend,
                    std::optional<Narrow> products, Index unrounded = 0);
// As for the nodes of a graph.
Enclosures erf(const Enclosures& values);
Enclosures losing(const Enclosures& values, double share);

/// Which outputs their enclosures could not show to be the only accepted value, and the errors of the others.
struct Doubts {
  struct Place {
    Index row;
    Index column;
  };

  std::vector<Place> places;
  Index seen = 0;
  double error_squares = 0;
  double reference_squares = 0;

  /// `observed` was rounded to nearest, in a format of 16 bits. Its rows are numbered from `first_row`.
  void add(const Enclosures& observed, Format format, const Enclosures& expected, Index first_row);
  /// To be worth picking out.
  bool are_too_many() const { return 4 * std::ssize(places) > seen; }
  /// Of the outputs that are not in doubt.
  Screen settled() const;
  /// Of all that were seen, given those in doubt and their balls. Nothing unless all are accepted.
  std::optional<Screen> resolved(const Balls& observed, const Balls& expected, Narrow to) const;
};

}  // namespace radiance
