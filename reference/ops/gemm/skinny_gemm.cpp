#include "../common.hpp"

namespace radiance::ops {

Op skinny_gemm() {
  OpBuilder op("skinny_gemm", "A linear layer, on a few tokens or many.", "out = x * transpose(weight) + bias");
  declare_dtype(op, false);
  // vLLM's own kernel serves up to 5 rows, and one matrix instruction takes 16.
  const Axis m = op.axis({.name = "m", .item = "token", .doc = "tokens", .max = 520, .edges = {5, 6, 16, 17, 32, 64}});
  const Axis n =
      op.axis({.name = "n", .item = "feature", .doc = "output features", .max = 262144, .edges = {16, 48, 96, 256}});
  const Axis k = op.axis({.name = "k",
                          .item = "input",
                          .doc = "input features",
                          .max = 40000,
                          .edges = {16, 256, 2048, 5120, 16384, 32768}});
  const Operand x = op.input("x", "The tokens", {m, k}, "dtype", fills::activation());
  op[x].strides = Strides::any;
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
  op->preset = [](const Model& model, Index tokens) {
    return pinned(
        {{"m", std::min<Index>(tokens, 512)}, {"n", model.at("out_features")}, {"k", model.at("in_features")}},
        {{"bias", "no"}});
  };
  return op.reference(equations([=](Equations& e, const Frame& f) {
    const Expression sums = product(e[x], transpose(e[weight]), summation(f), f.format(x));
    e.expect(out, f.has(bias) ? e.narrow_if("narrow-before-bias", sums, f.format(out)) + e[bias] : sums);
  }));
}

}  // namespace radiance::ops
