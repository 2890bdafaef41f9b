#pragma once

#include "radiance/reference/balls.hpp"

namespace radiance {

/// What the FP8 matrix units of Hopper and Ada may lose of left * transpose(right). Each step of 32 products aligns
/// them and the accumulator to the largest, and cuts all to 13 fraction bits.
class Fp8Accumulator {
 public:
  /// A stretch of one side: its codes' own values, and the scale of each.
  struct Factor {
    Balls codes;
    Balls scales;
    Format format;
  };

  Fp8Accumulator(Index rows, Index columns);

  /// Every scaled product is a multiple of `grain`, unless that is zero.
  void add(const Factor& left, const Factor& right, double grain);
  /// Adds the losses to each radius of a LongDot's total.
  void widen(const Balls& total) const;

 private:
  /// In scaled units.
  struct Cell {
    double sum = 0, lowest = 0, highest = 0;
    double lost = 0, least_lost = 0, most_lost = 0;
    double squares = 0, units = 0, magnitude = 0;
  };

  Index columns_;
  Index terms_ = 0;
  double grain_;
  std::vector<Cell> cells_;
};

}  // namespace radiance
