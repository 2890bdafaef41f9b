#include "../common.hpp"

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
    return pinned({{"m", 12}, {"n", 2 * model.at("value_heads")}, {"k", model.at("hidden")}}, {{"bias", "no"}});
  };
  return op.reference([=](Frame& frame) {
    constexpr Index tile_tokens = 64;
    constexpr Index tile_features = 96;
    const Index tiles = ceil_div(frame[n], tile_features);
    const Accumulation summing = accumulation(frame, frame.format(x));
    const bool narrows_first = frame.has(bias) && frame.uses("narrow-before-bias");
    // A small call gains nothing from a first pass, and keeps its exact figures.
    const bool screens = frame.effort() == Effort::screen && frame[n] * frame[k] >= 1 << 18 && !narrows_first &&
                         !summing.partials && !summing.accumulator;
    frame.parallel(ceil_div(frame[m], tile_tokens) * tiles, [&](Frame& f, Index task) {
      const Span tokens = piece(task / tiles, tile_tokens, f[m]);
      const Span features = piece(task % tiles, tile_features, f[n]);
      const Balls offsets = f.has(bias) ? f.load(bias(features)) : Balls();
      if (screens) {
        const std::optional<Screen> found =
            screen_rough_dots(f.memory(x(tokens, all)), f.memory(weight(features, all)), offsets,
                              f.observed(out(tokens, features)), f.rounding(out));
        if (found) return f.settle(out(tokens, features), *found, {.is_statistical = true, .is_rough = true});
      }
      LongDot dot(tokens.count, features.count, summing);
      for (Index i = 0; i * LongDot::stretch < f[k]; ++i) {
        const Span inner = piece(i, LongDot::stretch, f[k]);
        dot.add(f.load(x(tokens, inner)), f.load(weight(features, inner)));
      }
      if (narrows_first) {
        const auto finish = [&](const Balls& sums) { return f.narrow(sums, f.format(out)) + offsets; };
        return f.expect(out(tokens, features), through_each_radius(dot.total(), finish));
      }
      if (f.has(bias)) dot.add_term(offsets);
      f.expect(out(tokens, features), dot.total());
    });
  });
}

}  // namespace radiance::ops
