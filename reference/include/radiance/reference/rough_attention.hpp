// A first pass over softmax(factor * Q K + masks) V, which never holds a row's scores whole.
#pragma once

#include <functional>

#include "radiance/reference/block.hpp"

namespace radiance {

/// Of one matrix of each factor.
struct RoughAttention {
  /// Gives a box of itself, in pieces.
  using Factor = std::function<void(const Box&, const std::function<void(const Block&)>&)>;
  enum class Use : std::uint8_t { adds, shows, hides };
  struct Mask {
    Use use;
    Block values;                    ///< Loaded, and dense along the keys.
    std::vector<Index> row_offsets;  ///< Into those, for each query.
  };

  Factor queries, keys, values;
  Box query_box, key_box, value_box;  ///< The keys are columns.
  std::function<std::vector<Mask>(Span keys)> masks;
  double factor = 1;
  double cap = 0;         ///< Unless it is 0, a score s then becomes cap * (2 sigmoid(s) - 1).
  double score_loss = 0;  ///< The squares of the shares that its roundings may lose, summed.
  double weight_loss = 0;

  /// `result` is dense. Its balls lie within those that the nodes give one by one. Returns false if f32 cannot tell.
  bool evaluate(const Block& result) const;
};

}  // namespace radiance
