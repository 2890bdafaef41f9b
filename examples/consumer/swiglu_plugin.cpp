// Brings the op and its kernel to radiance-diff.
#include <radiance/plugin.hpp>
#include <radiance/plugin/ops.hpp>

#include "swiglu.hpp"

static void launch(const radiance::plugin::Call& call) {
  for (int64_t row = 0; row < call["out"].size(0); ++row) {
    const auto start = [&](const char* name) { return call[name].data<float>() + row * call[name].stride(0); };
    swiglu_row(start("gate"), start("up"), start("out"), call["out"].size(1));
  }
}

RADIANCE_OPS(swiglu_op())
RADIANCE_PLUGIN(plugin) { plugin.add("my_swiglu", "swiglu", "host", launch).serves("dtype=f32"); }
