// How the host kernels read a matrix whose blocks each have a scale.
#pragma once

#include "host.hpp"

namespace radiance::selftest {

/// Where scale (i, j) lies, in C order, among stored scales of so many columns.
inline Index scale_offset(const std::string& layout, Index i, Index j, Index columns) {
  if (layout == "blocked") return 512 * (i / 128 * (columns / 4) + j / 4) + 16 * (i % 32) + 4 * (i % 128 / 32) + j % 4;
  if (layout == "aiter")
    return 256 * (i / 32 * (columns / 8) + j / 8) + 64 * (j % 4) + 4 * (i % 16) + 2 * (j % 8 / 4) + i % 32 / 16;
  return i * columns + j;
}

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
    const Index size = block_columns(operand);
    const bool in_tiles = is_tiled(view);
    std::vector<float> blocks(ceil_div(columns(), size));
    for (Index j = 0; in_tiles && j < std::ssize(blocks); ++j) {
      const Index offset = scale_offset(host_.word("scale_layout"), row, j, view.size(1));
      blocks[j] = view(offset / view.size(1), offset % view.size(1));
    }
    if (!in_tiles) blocks = view.row(place(row / block_size(rows(), view.size(matrix_ ? 1 : 0))));
    for (Index i = 0; i < columns(); ++i) values[i] = blocks[i / size];
    return values;
  }

  /// How many values of a row share an entry of the operand.
  Index block_columns(std::string_view operand) const {
    const View view = host_[operand];
    if (is_tiled(view)) return view.format() == Format::e8m0 ? 32 : 16;
    return block_size(columns(), view.size(matrix_ ? 2 : 1));
  }

 private:
  bool is_tiled(const View& scales) const {
    return host_.params.contains("scale_layout") && host_.word("scale_layout") != "linear" &&
           info(scales.format()).bytes == 1;
  }

  static Index block_size(Index extent, Index blocks) {
    Index size = blocks == extent ? 1 : 16;
    while (ceil_div(extent, size) > blocks) size *= 2;
    return size;
  }

  View::Place place(Index row) const { return matrix_ ? View::Place{*matrix_, row} : View::Place{row}; }

  const Host& host_;
  View codes_;
  std::optional<Index> matrix_;
};

}  // namespace radiance::selftest
