#include "common.hpp"
#include "ops.hpp"

namespace radiance::ops {

Op skinny_gemm() {
  OpBuilder op("skinny_gemm", "A linear layer on a few tokens.", "out = x * transpose(weight) + bias");
  declare_dtype(op, false);
  // vLLM's own kernel serves up to 5 rows, and one matrix instruction takes 16.
  const Axis m = op.axis({.name = "m", .item = "token", .doc = "tokens", .max = 64, .edges = {5, 6, 16, 17, 32}});
  const Axis n =
      op.axis({.name = "n", .item = "feature", .doc = "output features", .max = 8200, .edges = {16, 48, 96, 256}});
  const Axis k = op.axis({.name = "k",
                          .item = "input",
                          .doc = "input features",
                          .max = 40000,
                          .edges = {16, 256, 2048, 5120, 16384, 32768}});
  const Operand x = op.input("x", "The tokens", {m, k}, "dtype", fills::activation());
  const Operand weight = op.input("weight", "One row per output feature", {n, k}, "dtype", fills::weight(0.05));
  const Operand bias = op.optional(op.input("bias", "Added in f32", {n}, "dtype", fills::weight()));
  const Operand out = op.output("out", "The products", {m, n}, "dtype");
  declare_accumulation(op);
  op.step({"narrow-before-bias",
           "the product is rounded to the output's format before the bias is added, as in cuBLASLt's split-K path",
           [bias](const Call& call) { return call.input(bias) != nullptr; }});
  op->recipes = {"plain", "narrow-before-bias"};
  op->propagates_nan = true;
  op->work = [=](const Sizes& s) { return s[m] * s[n] * s[k] / 16; };
  op->preset = [](const Model& model, Index) {
    return pinned({{"m", 12}, {"n", 2 * model.value_heads}, {"k", model.hidden}}, {{"bias", "no"}});
  };
  return op.reference([=](Frame& frame) {
    constexpr Index tile_tokens = 64;
    constexpr Index tile_features = 96;
    const Index tiles = ceil_div(frame[n], tile_features);
    frame.parallel(ceil_div(frame[m], tile_tokens) * tiles, [&](Frame& f, Index task) {
      const Span tokens = piece(task / tiles, tile_tokens, f[m]);
      const Span features = piece(task % tiles, tile_features, f[n]);
      LongDot dot(tokens.count, features.count, accumulation(f, f.format(x)));
      for (Index i = 0; i * LongDot::stretch < f[k]; ++i) {
        const Span inner = piece(i, LongDot::stretch, f[k]);
        dot.add(f.load(x(tokens, inner)), f.load(weight(features, inner)));
      }
      if (f.has(bias) && f.uses("narrow-before-bias")) {
        const auto finish = [&](const Balls& sums) { return f.narrow(sums, f.format(out)) + f.load(bias(features)); };
        return f.expect(out(tokens, features), through_each_radius(dot.total(), finish));
      }
      if (f.has(bias)) dot.add_term(f.load(bias(features)));
      f.expect(out(tokens, features), dot.total());
    });
  });
}

}  // namespace radiance::ops
