// The worst case is 38% of a typical output at K = 5120, and real kernels err by 0.2%. So the statistical radii come
// from cutting these very products, at the coarsest unit that any kernel can have: that of the largest sum of any
// stretch that ends here. A product loses no less at a coarser unit, so this covers every split of K, and every
// interval at which a kernel moves its sum to f32.
#include "radiance/reference/fp8_accumulator.hpp"

#include "ball.hpp"

namespace radiance {

using namespace numerics;

namespace {

constexpr Index step = 32;
constexpr Index lanes = 32;
constexpr double kept = 0x1p-13;

// One step of some rows, with the rows innermost. Alignment goes by the exponent fields, so a subnormal code counts as
// the smallest normal one.
struct Step {
  float values[step][lanes] = {};
  float binades[step][lanes] = {};
  double scales[lanes] = {};

  Step(const Fp8Accumulator::Factor& factor, Span rows, Span terms) {
    const double floor = smallest_normal(factor.format);
    for (Index row = 0; row < rows.count; ++row) {
      const Index first = (rows.begin + row) * factor.codes.columns + terms.begin;
      for (Index k = 0; k < terms.count; ++k) {
        const double code = factor.codes.mid[first + k];
        values[k][row] = static_cast<float>(code);
        binades[k][row] = code == 0 ? 0 : static_cast<float>(binade_within(code, floor, 0x1p16));
        scales[row] = larger(std::abs(factor.scales.mid[first + k]), scales[row]);
      }
    }
  }
};

}  // namespace

Fp8Accumulator::Fp8Accumulator(Index rows, Index columns)
    : columns_(columns), grain_(f32_max), cells_(rows * columns) {}

void Fp8Accumulator::add(const Factor& left, const Factor& right, double grain) {
  const auto piece = [](Index first, Index size, Index total) { return Span{first, std::min(size, total - first)}; };
  const auto add_row = [](const Step& a, Index row, const Step& b, std::span<Cell> cells) {
    float top[lanes] = {};
    float unit[lanes] = {};
    float inverse[lanes] = {};
    for (Index k = 0; k < step; ++k) {
#pragma omp simd
      for (Index j = 0; j < lanes; ++j) top[j] = std::max(top[j], a.binades[k][row] * b.binades[k][j]);
    }
    for (std::size_t j = 0; j < cells.size(); ++j) {
      const double reach = larger(cells[j].highest - cells[j].sum, cells[j].sum - cells[j].lowest);
      const double level = larger(reach / (a.scales[row] * b.scales[j]), top[j]);
      unit[j] = static_cast<float>(kept * binade_within(level, 0x1p-40, 0x1p60));
      inverse[j] = 1 / unit[j];
    }
    float sum[lanes] = {};
    float lost[lanes] = {};
    float squares[lanes] = {};
    float magnitude[lanes] = {};
    for (Index k = 0; k < step; ++k) {
#pragma omp simd
      for (Index j = 0; j < lanes; ++j) {
        const float term = a.values[k][row] * b.values[k][j];
        const float loss = term - std::trunc(term * inverse[j]) * unit[j];
        sum[j] += term;
        lost[j] += loss;
        squares[j] += loss * loss;
        magnitude[j] += std::abs(term);
      }
    }
    for (std::size_t j = 0; j < cells.size(); ++j) {
      if (top[j] == 0) continue;
      Cell& cell = cells[j];
      const double scale = a.scales[row] * b.scales[j];
      cell.sum += scale * sum[j];
      cell.lowest = smaller(cell.lowest, cell.sum);
      cell.highest = larger(cell.highest, cell.sum);
      cell.lost += scale * lost[j];
      cell.least_lost = smaller(cell.least_lost, cell.lost);
      cell.most_lost = larger(cell.most_lost, cell.lost);
      // The accumulator is cut as it is aligned, and the step's sum once more, which may have grown past the unit.
      const double own = scale * larger(unit[j], kept * std::abs(sum[j]));
      cell.squares += scale * scale * squares[j] + 2 * own * own;
      cell.units += own;
      cell.magnitude += scale * larger(magnitude[j], top[j]);
    }
  };
  terms_ += left.codes.columns;
  grain_ = std::min(grain_, grain);
  for (Index k = 0; k < left.codes.columns; k += step) {
    const Span terms = piece(k, step, left.codes.columns);
    for (Index first_row = 0; first_row < left.codes.rows; first_row += lanes) {
      const Span rows = piece(first_row, lanes, left.codes.rows);
      const Step a(left, rows, terms);
      for (Index first = 0; first < columns_; first += lanes) {
        const Span columns = piece(first, lanes, columns_);
        const Step b(right, columns, terms);
        for (Index row = 0; row < rows.count; ++row)
          add_row(a, row, b, std::span(cells_).subspan((first_row + row) * columns_ + first, columns.count));
      }
    }
  }
}

// With S the sum of magnitudes, no unit exceeds 2^-13 S. Each product loses one at most, and each step of 16 or more
// two besides. If the unit is no coarser than the grain, nothing is lost.
//
// The losses point toward zero, so they add up where the products have one sign. The range of their running sum is
// that drift, for any stretch. The accumulator's own cuts lose only as it passes a power of two, for which a quarter of
// the steps are allowed, at half a unit each. What is left is noise, whose variance is at most the sum of squares.
void Fp8Accumulator::widen(const Balls& total) const {
  const auto cuts = static_cast<double>(terms_ + 2 * ceil_div(terms_, 16));
  for (Index i = 0; i < total.size(); ++i) {
    const Cell& cell = cells_[i];
    if (kept * cell.magnitude < grain_) continue;
    const double proven = cuts * kept * cell.magnitude;
    const double drift = cell.most_lost - cell.least_lost + cell.units / 8;
    total.radius[i] += proven;
    total.plausible[i] += smaller(drift + 6 * std::sqrt(cell.squares), proven);
    total.typical[i] += drift + 1.5 * std::sqrt(cell.squares);
  }
}

}  // namespace radiance
