#pragma once

#include "radiance/core/expression.hpp"

namespace radiance::ops {

/// `activation` is silu, sigmoid, gelu or gelu_tanh.
Expression activated(Expression gate, const std::string& activation);

}  // namespace radiance::ops
