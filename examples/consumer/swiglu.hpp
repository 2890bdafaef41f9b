// An op of this project's own, and a kernel of it.
#pragma once

#include <cmath>
#include <radiance/core/op_builder.hpp>
#include <radiance/reference/fills.hpp>
#include <radiance/reference/frame.hpp>

inline radiance::Op swiglu_op() {
  using namespace radiance;
  OpBuilder op("swiglu", "The gated activation of an MLP.", "out = silu(gate) * up");
  op.choice({"dtype", "The format of every operand", {"bf16", "f16", "f32"}});
  const Axis rows = op.axis({.name = "rows", .item = "row", .doc = "tokens", .max = 64});
  const Axis channels = op.axis({.name = "channels", .item = "channel", .doc = "D", .max = 1100, .edges = {64, 1024}});
  const Operand gate = op.input("gate", "Activated", {rows, channels}, "dtype", fills::moderate(2));
  const Operand up = op.input("up", "Multiplied", {rows, channels}, "dtype", fills::activation());
  const Operand out = op.output("out", "The products", {rows, channels}, "dtype");
  return op.reference([=](Frame& frame) {
    frame.parallel(frame[rows], [&](Frame& f, Index row) {
      f.expect(out(row, all), silu(f.load(gate(row, all))) * f.load(up(row, all)));
    });
  });
}

inline void swiglu_row(const float* gate, const float* up, float* out, std::int64_t channels) {
  for (std::int64_t i = 0; i < channels; ++i) out[i] = gate[i] / (1 + std::exp(-gate[i])) * up[i];
}
