#include "faults.hpp"

#include <algorithm>
#include <cmath>

#include "radiance/reference/screen.hpp"

namespace radiance {
namespace {

// The elements per position of the axes before `axis`.
Index extent_from(const Shape& shape, Index axis) {
  return element_count(Shape(shape.begin() + std::min(axis, std::ssize(shape)), shape.end()));
}

}  // namespace

bool is_worse(Basis basis, double severity, const Faults& than) {
  return than.severity < 0 || (basis != than.basis ? basis < than.basis : severity > than.severity);
}

void merge(Faults& into, const Faults& from) {
  into.count += from.count;
  into.cells.resize(std::max(into.cells.size(), from.cells.size()));
  for (std::size_t i = 0; i < from.cells.size(); ++i) into.cells[i] += from.cells[i];
  if (!is_worse(from.basis, from.severity, into)) return;
  into.basis = from.basis;
  into.severity = from.severity;
  into.worst = from.worst;
  into.task = from.task;
  into.detail = from.detail;
}

void describe(Element& element, double expected, double low, double high) {
  element.expected = expected;
  element.low = low;
  element.high = high;
  const double nearest = accepted_values(&expected, nullptr, 1, {element.format}).mid[1];
  if (is_float(element.format) || !std::isnan(nearest))
    element.ulps = ulp_distance(element.format, element.bits, encode(element.format, nearest));
}

Grid::Grid(const Shape& shape)
    : shape_(shape),
      rows_(shape.empty() ? 1 : shape[0]),
      columns_(extent_from(shape, 1)),
      cell_rows_(std::min(rows_, CellMap::largest_side)),
      cell_columns_(std::min(columns_, CellMap::largest_side)) {}

Index Grid::cell_of(const Position& position) const {
  Index across = 0;
  for (std::size_t axis = 1; axis < shape_.size(); ++axis) across = across * shape_[axis] + position[axis];
  return position[0] * cell_rows_ / rows_ * cell_columns_ + across * cell_columns_ / columns_;
}

// Cells are in order along a row, so elements between two of one cell lie in it too.
void Grid::count(const Region& region, Index columns, std::span<const Index> elements, Faults& faults) const {
  faults.count += std::ssize(elements);
  const auto place_of = [&](Index i) {
    return std::pair(i / columns, cell_of(region.position(i / columns, i % columns)));
  };
  for (std::size_t count = 1; !elements.empty(); elements = elements.subspan(count)) {
    const std::pair first = place_of(elements[0]);
    count = std::min(2 * count, elements.size());
    while (count > 1 && place_of(elements[count - 1]) != first) count /= 2;
    faults.cells[first.second] += static_cast<double>(count);
  }
}

CellMap Grid::empty_map(const Call& call, Operand operand) {
  const Shape& shape = call.output(operand)->shape;
  const Grid grid(shape);
  std::vector<std::string> items;
  for (const Axis axis : call.form(operand).axes) items.push_back(call.op()[axis].item);
  if (items.empty()) items.emplace_back();
  if (call.capture().pool_rests.contains(call.op()[operand].name)) items.front() = "kept " + items.front();
  return {items.front(),
          join({items.begin() + 1, items.end()}, " x "),
          grid.rows_,
          grid.columns_,
          grid.cell_rows_,
          grid.cell_columns_,
          {},
          extent_from(shape, 2)};
}

}  // namespace radiance
