// Matrices of codes whose blocks each have a scale.
#pragma once

#include "radiance/core/op_builder.hpp"
#include "radiance/reference/equations.hpp"
#include "radiance/reference/scaled_tile.hpp"

namespace radiance {

/// `word` is a format, or a setting that leads to one.
Format format_named(const Settings& settings, std::string word);

struct QuantisedSpec {
  std::string name;
  std::string doc;
  std::string scale_name;
  std::vector<Axis> axes;  ///< The last two are the rows and the columns, which count values and not bytes.
  /// Each names a choice. That of the block has values such as tensor, row, 1x32 and 128x128.
  std::string format, scale_format, block;
  double size = 1;            ///< Of a generated value, once it is scaled.
  bool is_left = false;       ///< Exact cases keep a left factor dense, and thin out a right one.
  bool may_be_tiled = false;  ///< Whether scales of one byte are in the order of the op's parameter scale_layout.
};

struct QuantisedMatrix {
  Operand codes, scale;
  Axis block_rows, block_columns;  ///< 0 where a block spans the whole axis.
  Axis tiled;                      ///< 1 if the scales are stored in tiles.

  /// In a recorded call the shape of the scales gives the blocks.
  static QuantisedMatrix declare(OpBuilder& op, const QuantisedSpec& spec);

  /// A tile of an operand that has an entry for each block.
  Balls blocks_at(const Frame& frame, Operand per_block, Span down, Span across,
                  std::optional<Index> matrix = {}) const;
  /// Its entries for each of the rows.
  Balls per_row(const Frame& frame, Operand per_block, Span rows, std::optional<Index> matrix = {}) const;
  /// Whole rows, for a first pass. A u4x2 code stands for itself less 8.
  ScaledTile tile(const Frame& frame, Span rows, std::optional<Index> matrix = {}) const;
  /// A tile of the codes' own values, and the scale of each. `matrix` picks one of a stack.
  Balls codes_at(const Frame& frame, Span rows, Span columns, std::optional<Index> matrix = {}) const;
  Balls per_code(const Frame& frame, Operand per_block, Span rows, Span columns,
                 std::optional<Index> matrix = {}) const;
  /// One matrix of a stack, scaled if the call has scales. A u4x2 code stands for itself less 8.
  Expression values(Equations& e, Index matrix) const;
};

/// Declares the choices that the schemes name. Generated cases take all of one scheme, of those that agree with what is
/// pinned. The first scheme is the simplest.
void declare_schemes(OpBuilder& op, const std::vector<Settings>& schemes);

}  // namespace radiance
