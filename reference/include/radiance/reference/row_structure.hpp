#pragma once

#include <algorithm>

#include "radiance/core/structure.hpp"

namespace radiance {

/// A structure of an op whose rows are a free axis. It need own no operand.
class RowStructure : public Structure {
 public:
  std::string row_axis;

  void keep_rows_few(Drawing& drawing) const override {
    if (drawing.is_open(row_axis))
      drawing.set(row_axis, std::clamp<Index>(parse_integer(drawing.settings.at(row_axis), row_axis), 4, 32));
  }
  std::vector<double> indices(const OperandSpec& /*operand*/, const Shape& /*shape*/, const Settings& /*settings*/,
                              const Sizes& /*sizes*/, Random /*random*/) const override {
    return {};
  }
};

}  // namespace radiance
