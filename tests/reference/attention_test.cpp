// The first pass over attention must expect what the nodes do one by one, and allow no more.
#include <gtest/gtest.h>

#include <cmath>

#include "../../reference/graph/statistics.hpp"
#include "radiance/check/recorded.hpp"
#include "radiance/reference/equations.hpp"

namespace radiance {
namespace {

class NoSink final : public Sink {
  void expect(const Region& /*region*/, const Balls& /*values*/) override {}
  void expect_bits(const Region& /*region*/, const Tile& /*source*/) override {}
  double expect_noisy(const Region& /*region*/, const NoisyTile& /*tile*/) override { return 0; }
  void expect_noisy_total(const Region& /*region*/, Noise /*noise*/, double /*squared_error*/) override {}
  std::unique_ptr<Sink> fork() override { return std::make_unique<NoSink>(); }
  void join(Sink& /*forked*/) override {}
};

// Two heads of keys, each for three of queries, in one of the ways that people write it.
struct Example {
  explicit Example(Random random, double spoilt_value = 1) {
    const Format format = random.pick<Format>({Format::bf16, Format::f16});
    const auto [tokens, keys] = std::pair(random.pick<Index>({1, 5, 23}), random.between(64, 420));
    const Index size = random.pick<Index>({7, 32, 40});
    const auto input = [&](const char* name, const Shape& shape, double scale) {
      std::vector<double> values(element_count(shape));
      for (double& value : values) value = scale * random.normal();
      values.back() *= spoilt_value;
      capture.inputs[name] = Tensor::from_values(format, shape, values);
      return operand(*graph, Kind::input, name, format, shape);
    };
    const auto held = [&](Expression x) { return may_round(x, format); };
    const Expression q = input("q", {2, tokens * 3, size}, random.pick<double>({0.1, 1, 6}));
    Expression k = transpose(input("k", {2, keys, size}, 1));
    Expression v = input("v", {2, keys, size + 3}, 1);
    if (random.chance(0.3)) std::tie(k, v) = std::pair(held(k * 0.7), held(v * 1.3));
    const double scale = 1 / std::sqrt(size);
    Expression s = random.chance(0.5) ? product(held(q * scale), k) : held(held(product(q, k)) * scale);
    s = reshape(s, {2, tokens, 3, keys});
    if (const auto cap = random.pick<double>({0, 0, 2.5, 30}); cap != 0) s = tanh(s / cap) * cap;
    const Expression last = reshape(positions(*graph, tokens) + s.integer(keys - tokens), {-1, 1, 1});
    if (random.chance(0.5)) s = select(positions(*graph, keys) <= last, s, s.real(-HUGE_VAL));
    if (random.chance(0.3)) s = select(positions(*graph, keys) < last - s.integer(40), s.real(-HUGE_VAL), s);
    if (random.chance(0.3)) s = s + input("bias", {2, 1, 3, keys}, 1);
    Expression weights = held(softmax(s));
    const Expression sizes = (positions(*graph, keys) + 500.5) / 500;
    if (random.chance(0.3)) weights = weights * (held(sizes) / sizes);
    const Expression out = product(reshape(weights, {2, -1, keys}), v);
    expect_results({{"out", out, format}});
    // A product pools its estimate over the heads of a tile.
    target = {out.id, Box::whole(out.shape()).with(0, {1, 1})};
    capture.outputs["out"] = Tensor::from_values(format, out.shape(), std::vector<double>(2 * target.box.size()));
    capture.graph = graph;
  }

  Block evaluated(bool is_rough) const {
    const Call call = recorded_call(capture);
    const Recipe recipe;
    NoSink sink;
    Frame frame(call, recipe, sink);
    const EvaluatorOptions options{{plausible_deviations, Rounding::nearest_even, false}, is_rough, {}, is_rough};
    return Evaluator(frame, *graph, {target}, options).whole(frame);
  }

  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  Capture capture{.op = "traced"};
  Target target;
};

TEST(GraphAttention, FirstPassStaysWithinTheBallsOfTheNodes) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    const Example example{Random(seed)};
    ASSERT_TRUE(Attention::match(*example.graph, example.target.node)) << seed;
    const auto [rough, exact] = std::pair(example.evaluated(true), example.evaluated(false));
    for (Index i = 0; i < exact.box.size(); ++i) {
      const double error = std::abs(rough.mid[i] - exact.mid[i]);
      ASSERT_LE(error + rough.radius[i], exact.radius[i]) << seed;
      ASSERT_LE(error, 0.05 * std::sqrt(exact.variance[i])) << seed;
      ASSERT_LE(rough.variance[i], exact.variance[i]) << seed;
      ASSERT_GE(rough.variance[i], 0.3 * exact.variance[i]) << seed;
    }
  }
}

TEST(GraphAttention, FirstPassLeavesWhatIsNotFiniteToTheNodes) {
  for (const double value : {double{NAN}, HUGE_VAL})
    EXPECT_THROW(Example(Random(1), value).evaluated(true), UnfitForFirstPass);
}

}  // namespace
}  // namespace radiance
