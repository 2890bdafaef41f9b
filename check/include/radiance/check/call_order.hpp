#pragma once

#include <compare>

#include "radiance/core/settings.hpp"

namespace radiance {

/// When a server made a call, read from a capture's meta. What the meta does not say is -1.
struct CallOrder {
  Index step = -1;
  Index call = -1;  ///< Counts the calls of one process.
  Index layer = -1;
  Index rank = -1;

  CallOrder() = default;
  /// A value may be a name with a number in it, such as "model.layers.3.linear_attn".
  explicit CallOrder(const Settings& meta);

  /// Ranks run side by side, so an early call of any rank precedes a late call of another.
  auto operator<=>(const CallOrder&) const = default;
};

/// "step 3, layer 5, rank 0", as far as the meta says.
std::string describe_order(const Settings& meta);

}  // namespace radiance
