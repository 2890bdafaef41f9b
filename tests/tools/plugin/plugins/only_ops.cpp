// A plug-in without kernels.
#include <radiance/plugin/ops.hpp>

#include "../../../../examples/consumer/swiglu.hpp"

RADIANCE_OPS(swiglu_op())
