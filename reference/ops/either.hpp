#pragma once

#include "radiance/core/expression.hpp"

namespace radiance::ops {

/// A ball around both, where a kernel may have either in each element. The test is one that no bound can settle.
inline Expression either(Expression a, Expression b) {
  return select(convert(Kind::may_round, a.real(1), Format::f32, 0x1p-24) < a.real(1), a, b);
}

}  // namespace radiance::ops
