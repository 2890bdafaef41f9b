// Counts wrong elements, by where they lie.
#pragma once

#include "radiance/check/verdict.hpp"
#include "radiance/core/call.hpp"

namespace radiance {

/// The wrong elements of one kind in one operand.
struct Faults {
  Index count = 0;
  Basis basis = Basis::statistical;  ///< Of the worst.
  double severity = -1;
  Element worst;
  double task = 0;  ///< That gave the worst, as Focus::share.
  std::string detail;
  std::vector<double> cells;
};

/// A fault on a firmer basis is the worse one, whatever its size.
bool is_worse(Basis basis, double severity, const Faults& than);
void merge(Faults& into, const Faults& from);
/// Says what the element should have been.
void describe(Element& element, double expected, double low, double high);

/// The cells over a tensor: its first axis goes down, and the others across. A scalar has one cell.
class Grid {
 public:
  explicit Grid(const Shape& shape);

  Index size() const { return cell_rows_ * cell_columns_; }
  Index cell_of(const Position& position) const;
  /// `elements` are in order, within a region that has so many columns.
  void count(const Region& region, Index columns, std::span<const Index> elements, Faults& faults) const;
  /// With labels, and no cells.
  static CellMap empty_map(const Call& call, Operand operand);

 private:
  const Shape& shape_;
  Index rows_;
  Index columns_;
  Index cell_rows_;
  Index cell_columns_;
};

}  // namespace radiance
