// A plug-in without kernels.
#include <radiance/plugin/ops.hpp>
#include <radiance/reference/equations.hpp>
#include <radiance/reference/fills.hpp>

static radiance::Op swiglu_op() {
  using namespace radiance;
  OpBuilder op("swiglu", "The gated activation of an MLP.", "out = silu(gate) * up");
  const Axis rows = op.axis({.name = "rows", .item = "row", .doc = "tokens", .max = 64});
  const Axis channels = op.axis({.name = "channels", .item = "channel", .doc = "D", .max = 300});
  const Operand gate = op.input("gate", "Activated", {rows, channels}, "bf16", fills::moderate(2));
  const Operand up = op.input("up", "Multiplied", {rows, channels}, "bf16", fills::activation());
  const Operand out = op.output("out", "The products", {rows, channels}, "bf16");
  return op.reference(equations([=](Equations& e, const Frame&) { e.expect(out, silu(e[gate]) * e[up]); }));
}

RADIANCE_OPS(swiglu_op())
