// Ops that compute each token's row on its own, and their two endings: plain values, or codes and scales.
#pragma once

#include "../common.hpp"
#include "radiance/core/drawing.hpp"

namespace radiance::ops {

struct TokenRows {
  Axis tokens;
  Axis channels;
  /// The rows before they are rounded. It may expect other outputs on the way.
  std::function<Expression(Equations&)> value;
};
/// Declares the choice dtype too.
TokenRows declare_token_rows(OpBuilder& op);

/// Declares an axis that a call's shapes are free to size, and that a generated case sizes from its settings. `size`
/// throws an InputError if those contradict each other, and `tie` draws some of them again so that they seldom do.
Axis declare_tied_axis(OpBuilder& op, const TokenRows& rows, AxisSpec spec,
                       std::function<Index(const Settings&, const Sizes&)> size,
                       std::function<void(Drawing&)> tie = {});

/// Each of `firsts` with each of `seconds`.
std::vector<std::string> combined_recipes(const std::vector<std::string>& firsts,
                                          const std::vector<std::string>& seconds);

/// The rows are the output `out`.
Op with_output(OpBuilder op, const TokenRows& rows);
/// The rows are quantised, and may be the output `out` too. `source` has the format of the activations.
Op with_quantized_output(OpBuilder op, const TokenRows& rows, Operand source);

}  // namespace radiance::ops
