// How the host kernels read a matrix whose blocks each have a scale.
#pragma once

#include "host.hpp"

namespace radiance::selftest {

class ScaledMatrix {
 public:
  /// With `matrix`, the operands are stacks.
  ScaledMatrix(const Host& host, std::string_view codes, std::optional<Index> matrix = {})
      : host_(host), codes_(host[codes]), matrix_(matrix) {}

  Index rows() const { return codes_.size(matrix_ ? 1 : 0); }
  Index columns() const { return codes_.size(matrix_ ? 2 : 1); }
  Format format() const { return codes_.format(); }
  std::vector<float> codes(Index row) const { return codes_.row(place(row)); }

  /// The entries of an operand with one for each block, for each column of a row.
  std::vector<float> per_column(std::string_view operand, Index row, float absent) const {
    std::vector<float> values(columns(), absent);
    if (!host_.has(operand)) return values;
    const View view = host_[operand];
    const std::vector<float> blocks = view.row(place(row / block_size(rows(), view.size(matrix_ ? 1 : 0))));
    for (Index i = 0, size = block_size(columns(), std::ssize(blocks)); i < columns(); ++i)
      values[i] = blocks[i / size];
    return values;
  }

  static Index block_size(Index extent, Index blocks) {
    Index size = blocks == extent ? 1 : 16;
    while (ceil_div(extent, size) > blocks) size *= 2;
    return size;
  }

 private:
  View::Place place(Index row) const { return matrix_ ? View::Place{*matrix_, row} : View::Place{row}; }

  const Host& host_;
  View codes_;
  std::optional<Index> matrix_;
};

}  // namespace radiance::selftest
