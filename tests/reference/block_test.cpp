// Soundness of each node's radius: whatever f32 arithmetic makes of values within the balls lies within the result.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "radiance/core/expression.hpp"
#include "radiance/reference/block.hpp"
#include "support.hpp"

namespace radiance {
namespace {

constexpr Arithmetic proven{HUGE_VAL, Rounding::nearest_even, false};
constexpr Index length = 45;

// Balls, and an f32 value within each. Half of the draws are exact.
struct Drawn {
  Drawn(Random& random, const Shape& shape, double low, double high) : block(Block::allocate(Box::whole(shape))) {
    const double share = random.pick<double>({0, 0, 1e-6, 1e-2});
    for (Index i = 0; i < block.box.size(); ++i) {
      const float value =
          values.emplace_back(static_cast<float>(random.uniform(low, high) * std::exp2(-random.between(0, 6))));
      block.radius[i] = share * std::abs(value);
      block.variance[i] = block.radius[i] * block.radius[i];
      block.mid[i] = value + block.radius[i] * random.pick<double>({-0.999, 0.3, 0.999});
    }
  }

  Block block;
  std::vector<float> values;
};

// The node that `write` makes of inputs like these.
Node node_of(const std::vector<Drawn>& drawn, const std::function<Expression(std::vector<Expression>)>& write) {
  Graph graph;
  std::vector<Expression> inputs;
  inputs.reserve(drawn.size());
  for (const Drawn& each : drawn) {
    const Box& box = each.block.box;
    inputs.push_back(
        operand(graph, Kind::input, "x", Format::f32, Shape(box.count.begin(), box.count.begin() + box.rank)));
  }
  return write(inputs).node();
}

Block applied(const Node& node, const std::vector<Drawn>& drawn) {
  std::vector<Block> blocks;
  blocks.reserve(drawn.size());
  for (const Drawn& each : drawn) blocks.push_back(each.block);
  return dense(apply(node, blocks, Box::whole(node.shape), proven));
}

// A radius that says nothing would hold anything, so it must be of the size of the inputs' errors too.
void expect_within(const Block& result, Index i, double value, double scale) {
  const double radius = result.radius != nullptr ? result.radius[i] : 0;
  RC_ASSERT(std::abs(value - result.mid[i]) <= radius * (1 + 1e-12));
  RC_ASSERT(radius <= scale);
}

float truncated_sum(const std::vector<float>& terms) {
  double sum = 0;
  for (const float term : terms) sum = round_to(Format::f32, sum + term, Rounding::toward_zero);
  return static_cast<float>(sum);
}

struct Function {
  Kind kind;
  float (*in_f32)(float, float);
  double low = -8;
};

const std::vector<Function> functions{
    {Kind::add, [](float a, float b) { return a + b; }},
    {Kind::subtract, [](float a, float b) { return a - b; }},
    {Kind::multiply, [](float a, float b) { return a * b; }},
    {Kind::divide, [](float a, float b) { return a * (1 / b); }, 1},
    {Kind::maximum, [](float a, float b) { return std::max(a, b); }},
    {Kind::minimum, [](float a, float b) { return std::min(a, b); }},
    {Kind::less, [](float a, float b) { return a < b ? 1.0F : 0.0F; }},
    {Kind::less_equal, [](float a, float b) { return a <= b ? 1.0F : 0.0F; }},
    {Kind::abs, [](float a, float) { return std::abs(a); }},
    {Kind::exp, [](float a, float) { return std::exp2(a * 1.44269504F); }},
    {Kind::log, [](float a, float) { return std::log2(a) * 0.693147181F; }, 1},
    {Kind::sqrt, [](float a, float) { return a * (1 / std::sqrt(a)); }, 1},
    {Kind::rsqrt, [](float a, float) { return 1 / std::sqrt(a); }, 1},
    {Kind::sin, [](float a, float) { return std::sin(a * 0.159154943F * 6.28318531F); }},
    {Kind::cos, [](float a, float) { return std::cos(a); }},
    {Kind::erf, [](float a, float) { return 1 - std::erfc(a); }},
    {Kind::sigmoid, [](float a, float) { return 1 / (1 + std::exp(-a)); }},
    {Kind::softplus, [](float a, float) { return std::log(1 + std::exp(a)); }},
    {Kind::floor, [](float a, float) { return std::floor(a); }},
    {Kind::nearest, [](float a, float) { return std::nearbyint(a); }},
};

RC_GTEST_PROP(Blocks, HoldEachFunctionInF32, (std::uint64_t seed)) {
  Random random(seed);
  for (const Function& function : functions) {
    std::vector<Drawn> x{{random, {length}, function.low, 8}};
    if (function.kind >= Kind::add) x.emplace_back(random, Shape{length}, function.low, 8);
    const Block result = applied(node_of(x, [&](const auto& inputs) { return elementwise(function.kind, inputs); }), x);
    for (Index i = 0; i < length; ++i) {
      const float value = function.in_f32(x[0].values[i], x.back().values[i]);
      expect_within(result, i, value, 1 + std::abs(value) / 8);
    }
  }
}

RC_GTEST_PROP(Blocks, HoldARoundingAtAnyScaleOrNone, (std::uint64_t seed, bool is_scaled)) {
  Random random(seed);
  const std::vector<Drawn> x{{random, {length}, -8, 8}};
  const Format format = random.pick<Format>({Format::bf16, Format::f16});
  Node node = node_of(x, [&](auto inputs) { return may_round(inputs[0], format); });
  node.is_scaled = is_scaled;
  const Block result = applied(node, x);
  for (Index i = 0; i < length; ++i) {
    const double value = x[0].values[i];
    const double scale = is_scaled ? random.uniform(1, 50) : 1;
    for (const Rounding ties : {Rounding::nearest_even, Rounding::ties_away})
      expect_within(result, i, round_to(format, value * scale, ties) / scale, std::abs(value) / 50 + 1e-7);
    expect_within(result, i, value, 1);
  }
}

RC_GTEST_PROP(Blocks, HoldSumsInAnyOrderAndMaxima, (std::uint64_t seed)) {
  Random random(seed);
  const std::vector<Drawn> x{{random, {length}, random.pick<double>({-8, 0}), 8}};
  const auto of = [&](Kind kind) {
    return applied(node_of(x, [&](auto inputs) { return along(kind, inputs[0], 0); }), x);
  };
  std::vector<float> terms = x[0].values;
  expect_within(of(Kind::running_sum), 20, truncated_sum({terms.begin(), terms.begin() + 21}), 2);
  random.shuffle(terms);
  expect_within(of(Kind::sum), 0, truncated_sum(terms), 4);
  std::ranges::sort(terms, std::greater());
  expect_within(of(Kind::max), 0, terms[0], 0.1);
  const Block largest = applied(node_of(x, [&](auto inputs) { return top(inputs[0], 0, 9, true).first; }), x);
  for (Index rank = 0; rank < 9; ++rank) expect_within(largest, rank, terms[rank], 0.1);
}

RC_GTEST_PROP(Blocks, RankAsASortDoesWithNansFirst, (std::uint64_t seed)) {
  Random random(seed);
  std::vector<Drawn> x{{random, {length}, -8, 8}};
  double* const scores = x[0].block.mid;
  x[0].block.radius = x[0].block.variance = nullptr;
  for (Index i = 0; i < length; ++i) scores[i] = random.pick<double>({scores[i], scores[i], 1, -HUGE_VAL, NAN});
  const Index wanted = random.between(1, length);
  const Block values = applied(node_of(x, [&](auto inputs) { return top(inputs[0], 0, wanted, true).first; }), x);
  const auto key = [](double score) { return std::isnan(score) ? HUGE_VAL : score; };
  std::ranges::sort(scores, scores + length, std::greater(), key);
  for (Index rank = 0; rank < wanted; ++rank) RC_ASSERT(key(values.mid[rank]) == key(scores[rank]));
}

RC_GTEST_PROP(Blocks, HoldAnOnlineSoftmax, (std::uint64_t seed)) {
  Random random(seed);
  const std::vector<Drawn> x{{random, {length}, -8, 8}};
  const Block result = applied(node_of(x, [&](auto inputs) { return softmax(inputs[0]); }), x);
  float largest = -HUGE_VALF;
  float total = 0;
  for (const float score : x[0].values) {
    const float earlier = std::exchange(largest, std::max(largest, score));
    total = total * std::exp(earlier - largest) + std::exp(score - largest);
  }
  for (Index i = 0; i < length; ++i) {
    const float share = std::exp2(x[0].values[i] * 1.44269504F - largest * 1.44269504F) * (1 / total);
    expect_within(result, i, share, share / 3);
  }
}

RC_GTEST_PROP(Blocks, HoldAProductAndItsRoughFormLiesWithin, (std::uint64_t seed)) {
  Random random(seed);
  const double low = random.pick<double>({-8, 0});
  const std::vector<Drawn> x{{random, {3, length}, low, 8}, {random, {length, 5}, low, 8}};
  const Node node = node_of(x, [&](auto inputs) { return product(inputs[0], inputs[1]); });
  const auto multiplied = [&](bool is_rough) {
    const auto whole = BlockProduct::start(node, x[0].block.box, x[1].block.box, is_rough);
    whole->add(BlockProduct::Side::right, x[1].block);
    whole->add(BlockProduct::Side::left, x[0].block);
    whole->multiply(Box::whole(node.shape));
    return whole->read(Box::whole(node.shape));
  };
  const Block exact = multiplied(false);
  const Block rough = multiplied(true);
  for (Index i = 0; i < 15; ++i) {
    std::vector<float> terms;
    terms.reserve(length);
    for (Index k = 0; k < length; ++k) terms.push_back(x[0].values[i / 5 * length + k] * x[1].values[k * 5 + i % 5]);
    random.shuffle(terms);
    expect_within(exact, i, truncated_sum(terms), 20);
    RC_ASSERT(std::abs(rough.mid[i] - exact.mid[i]) + rough.radius[i] <= exact.radius[i]);
  }
}

// The same weight in f32 is not streamed.
RC_GTEST_PROP(Blocks, StreamAWeightWithoutChangingItsBounds, (std::uint64_t seed, bool is_rough)) {
  Random random(seed);
  const auto terms = random.pick<Index>({256, 528, 1040});
  const Index columns = random.between(1, 19);
  const std::vector<Drawn> x{{random, {random.pick<Index>({1, 3, 6, 49, 70}), terms}, -8, 8},
                             {random, {terms, columns}, -8, 8}};
  const Node node = node_of(x, [&](auto inputs) { return product(inputs[0], inputs[1]); });
  // Two bf16 factors are multiplied in pairs, which one other value rules out.
  const Index size = x[0].block.box.size();
  for (double& value : std::span(x[0].block.mid, random.pick<Index>({0, size - 1, size})))
    value = round_to(Format::bf16, value);
  std::vector<double> values(x[1].values.begin(), x[1].values.end());
  const double scale = std::exp2(random.pick<double>({0, 0, -80, 70}));
  for (double& value : values) value = round_to(Format::bf16, scale * value);
  const auto multiplied = [&](Format format) {
    Tensor weight = Tensor::from_values(format, {columns, terms}, values);
    std::ranges::reverse(weight.shape);
    std::ranges::reverse(weight.strides);
    const auto whole = BlockProduct::start(node, x[0].block.box, x[1].block.box, is_rough);
    whole->add(BlockProduct::Side::right, Block::of(weight));
    whole->add(BlockProduct::Side::left, x[0].block);
    whole->multiply(Box::whole(node.shape));
    return whole->read(Box::whole(node.shape));
  };
  const Block streamed = multiplied(Format::bf16);
  const Block whole = multiplied(Format::f32);
  for (Index i = 0; i < whole.box.size(); ++i) {
    RC_ASSERT(std::abs(streamed.mid[i] - whole.mid[i]) <= whole.radius[i] * (is_rough ? 0.1 : 1e-6));
    RC_ASSERT(std::abs(streamed.radius[i] / whole.radius[i] - 1) < 1e-5);
    RC_ASSERT(scale != 1 || std::abs(streamed.variance[i] / whole.variance[i] - 1) < 1e-4);
  }
}

TEST(Blocks, KnowErfToFarBelowAnF32Ulp) {
  const Block x = Block::allocate(Box::whole({1400}), true);
  for (Index i = 0; i < 1400; ++i) x.mid[i] = static_cast<double>(i - 700) / 97;
  const Block result = apply({.kind = Kind::erf}, std::array{x}, x.box, proven);
  for (Index i = 0; i < 1400; ++i) EXPECT_NEAR(result.mid[i], std::erf(x.mid[i]), 1e-13);
}

}  // namespace
}  // namespace radiance
