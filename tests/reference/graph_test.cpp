// Whole graphs: tiling, the statistical tier, and graphs in files.
#include <gtest/gtest.h>
#include <omp.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cmath>

#include "radiance/check/recorded.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/golden/graph_text.hpp"
#include "radiance/reference/equations.hpp"
#include "radiance/reference/evaluate.hpp"
#include "support.hpp"

namespace radiance {
namespace {

Tensor drawn(const Shape& shape, Format format, const std::function<double()>& draw) {
  std::vector<double> values(element_count(shape));
  std::ranges::generate(values, draw);
  return Tensor::from_values(format, shape, values);
}

// Its output is all zeros until it is given another.
Capture traced(Tensors inputs, Format format,
               const std::function<Expression(std::map<std::string, Expression>)>& write) {
  const auto graph = std::make_shared<Graph>();
  std::map<std::string, Expression> sources;
  for (const auto& [name, tensor] : inputs)
    sources[name] = operand(*graph, Kind::input, name, tensor.format, tensor.shape);
  const Expression result = write(sources);
  expect_results({{"out", result, format}});
  return {.op = "traced",
          .inputs = std::move(inputs),
          .outputs = {{"out", drawn(result.shape(), format, [] { return 0; })}},
          .graph = graph};
}

Verdict judged(Capture capture, const std::vector<double>& values) {
  Tensor& out = capture.outputs.at("out");
  out = Tensor::from_values(out.format, out.shape, values);
  return judge(recorded_call(capture), {.explain = false});
}

// Tiles straddle the merged axis, all of them need the largest value, and strips run backwards.
TEST(Graphs, AreCutIntoTilesWithoutChangingAValue) {
  Random random(1);
  const auto small = [&] { return static_cast<double>(random.between(-9, 9)); };
  const Tensors inputs{{"x", drawn({3, 40, 1100}, Format::i32, small)}, {"w", drawn({40, 70}, Format::i32, small)}};
  const Call call = recorded_call(traced(inputs, Format::i32, [](auto in) {
    const Expression rows = reshape(transpose(in["x"]), {3300, 40});
    const Expression sums = product(rows * rows, in["w"]);
    return slice(sums, 1, 69, 35, -2) - max(max(sums), 0);
  }));
  const std::vector<double> x = inputs.at("x").values();
  const std::vector<double> w = inputs.at("w").values();
  std::vector<double> sums(Index{3300} * 70);
  for (Index i = 0; i < std::ssize(sums); ++i) {
    for (Index k = 0; k < 40; ++k)
      sums[i] += std::pow(x[(i / 70 / 1100 * 40 + k) * 1100 + i / 70 % 1100], 2) * w[k * 70 + i % 70];
  }
  std::vector<double> expected;
  for (Index i = 0, largest = static_cast<Index>(std::ranges::max(sums)); i < Index{3300} * 35; ++i)
    expected.push_back(sums[i / 35 * 70 + 69 - i % 35 * 2] - static_cast<double>(largest));
  EXPECT_EQ(evaluate(call).mid.at("out").values(), expected);
}

// A norm, a product, a softmax and another product. Its radius is far wider than its values.
struct Chain {
  static constexpr Index rows = 24;
  static constexpr Index size = 48;

  Chain(Random& random, bool repeats_values) {
    const auto value = [&] { return repeats_values ? random.pick<double>({0.7, 1.3, -0.9}) : random.normal(); };
    capture = traced({{"x", drawn({rows, size}, Format::bf16, value)},
                      {"w", drawn({size, size}, Format::bf16, [&] { return value() / 4; })}},
                     Format::bf16, [](auto in) {
                       const auto held = [](Expression x) { return may_round(x, Format::bf16); };
                       const Expression normed = held(in["x"] * held(rsqrt(held(mean(in["x"] * in["x"])))));
                       return held(product(held(softmax(held(product(normed, in["w"])))), in["w"]));
                     });
  }

  // Bit i of `points` says whether it rounds at the ith point. The last bit rounds the weights before their division.
  std::vector<double> by_a_kernel(unsigned points) const {
    const auto held = [&](int point, double value) {
      return round_to((points >> point & 1) != 0 ? Format::bf16 : Format::f32, value);
    };
    const std::vector<double> x = capture.inputs.at("x").values();
    const std::vector<double> w = capture.inputs.at("w").values();
    std::vector<double> out(rows * size);
    for (Index row = 0; row < rows; ++row) {
      double squares = 0;
      for (Index k = 0; k < size; ++k) squares += x[row * size + k] * x[row * size + k];
      const double factor = held(1, 1 / std::sqrt(held(0, squares / size)));
      std::vector<double> powers(size);
      double total = 0;
      for (Index j = 0; j < size; ++j) {
        for (Index k = 0; k < size; ++k) powers[j] += held(2, x[row * size + k] * factor) * w[k * size + j];
        total += powers[j] = std::exp(held(3, powers[j]));
      }
      for (Index i = 0; i < size * size; ++i)
        out[row * size + i % size] +=
            ((points & 32) != 0 ? held(4, powers[i / size]) / total : held(4, powers[i / size] / total)) * w[i];
    }
    return out;
  }

  Capture capture;
};

RC_GTEST_PROP(Statistics, AdmitAnySubsetOfTheRoundings, (std::uint64_t seed, bool repeats_values)) {
  Random random(seed);
  const Chain chain(random, repeats_values);
  const Verdict verdict = judged(chain.capture, chain.by_a_kernel(static_cast<unsigned>(random.between(0, 63))));
  RC_ASSERT(verdict.status == Status::pass && verdict.basis == Basis::statistical);
}

TEST(Statistics, FindAGainAndNoiseThatTheRadiusAdmits) {
  Random random(2);
  const Chain chain(random, false);
  const std::vector<double> radii = evaluate(recorded_call(chain.capture)).radius.at("out").values();
  const auto finding = [&](const std::function<double(double)>& change) {
    std::vector<double> values = chain.by_a_kernel(0);
    for (std::size_t i = 0; i < values.size(); ++i)
      EXPECT_LT(std::abs(values[i] - std::exchange(values[i], change(values[i]))), radii[i]);
    const Verdict verdict = judged(chain.capture, values);
    return verdict.findings.empty() ? "none" : verdict.findings.back().kind;
  };
  EXPECT_EQ(finding([](double value) { return value * 1.01; }), "gain");
  EXPECT_NE(finding([&](double value) { return value + 0.003 * random.sign(); }), "none");
}

// A second opinion on one row leaves out the parts that a scatter sends elsewhere.
TEST(Statistics, TellOneWrongRowOfAScatterFromARightOne) {
  Random random(2);
  const auto value = [&] { return random.normal(); };
  const Tensors inputs{{"x", drawn({6, 64}, Format::bf16, value)},
                       {"w", drawn({64, 32}, Format::bf16, value)},
                       {"rows", Tensor::from_values(Format::i32, {6, 1}, std::vector<double>{0, 1, 2, 3, 1, 3})}};
  const Capture capture = traced(inputs, Format::bf16, [](auto in) {
    std::vector<Expression> rows;
    std::vector<Expression> parts;
    for (const Index first : {0, 2, 4}) {
      rows.push_back(slice(in["rows"], 0, first, 2));
      parts.push_back(may_round(product(slice(in["x"], 0, first, 2), in["w"]), Format::bf16));
    }
    return scatter(expand(in["x"].real(0), {4, 32}), 0, concatenate(rows, 0), concatenate(parts, 0), true, Format::f32);
  });
  std::vector<double> values = evaluate(recorded_call(capture)).mid.at("out").values();
  EXPECT_EQ(judged(capture, values).status, Status::pass);
  for (double& each : std::span(values).subspan(32, 32)) each *= -1;
  const Verdict verdict = judged(capture, values);
  ASSERT_EQ(verdict.status, Status::fail);
  EXPECT_EQ(verdict.findings.at(0).basis, Basis::proven);
  EXPECT_EQ(verdict.findings.at(0).worst.value().index.at(0), 1);
}

TEST(Graphs, AddEveryPartOfALongScatter) {
  Random random(4);
  const Index width = 1024;
  const Tensors inputs{{"x", drawn({2100, width}, Format::f32, [&] { return random.between(-9, 9); })},
                       {"rows", drawn({2100, 1}, Format::i32, [&] { return random.between(-70, 69); })}};
  const Capture capture = traced(inputs, Format::f32, [&](auto in) {
    std::vector<Expression> parts;
    for (Index first = 0; first < 2100; first += 100) parts.push_back(slice(in["x"], 0, first, 100) * 2);
    return scatter(expand(in["x"].real(1), {70, width}), 0, in["rows"], concatenate(parts, 0), true, Format::f32);
  });
  const std::vector<double> x = inputs.at("x").values();
  const std::vector<double> rows = inputs.at("rows").values();
  std::vector<double> sums(70 * width, 1);
  for (Index i = 0; i < std::ssize(x); ++i)
    sums[(static_cast<Index>(rows[i / width]) + 70) % 70 * width + i % width] += 2 * x[i];
  EXPECT_EQ(evaluate(recorded_call(capture)).mid.at("out").values(), sums);
}

TEST(Statistics, DoNotDependOnTheThreadCount) {
  Random random(3);
  const Capture capture = traced({{"x", drawn({700, 500}, Format::bf16, [&] { return random.normal(); })}},
                                 Format::bf16, [](auto in) { return may_round(exp(in["x"]), Format::bf16) * 3; });
  std::vector<double> values = capture.inputs.at("x").values();
  for (double& value : values) value = 3.006 * std::exp(value);
  const auto text_with = [&](int threads) {
    const int before = omp_get_max_threads();
    omp_set_num_threads(threads);
    const Verdict verdict = judged(capture, values);
    omp_set_num_threads(before);
    return to_text(Result{.verdict = verdict});
  };
  EXPECT_TRUE(test::mentions(text_with(1), "too large on average"));
  EXPECT_EQ(text_with(1), text_with(3));
}

// Whatever the checks let through must evaluate, and a part of it to the same values as the whole.
TEST(GraphFiles, OfRandomNodesAreRefusedOrEvaluateAlikeInParts) {
  Index compared = 0;
  for (Index seed = 0; seed < 800; ++seed) {
    Random random(seed);
    const auto value = [&] {
      return random.chance(0.02) ? random.pick<double>({NAN, -HUGE_VAL, 1e30})
                                 : static_cast<double>(random.between(-2, 2));
    };
    const Tensors inputs{
        {"x", drawn({2, 3, 4}, Format::bf16, value)},
        {"y", drawn({2, 4, 1}, Format::f32, value)},
        {"n", drawn({2, 1, 4}, Format::i32, [&] { return static_cast<double>(random.between(-1, 1)); })}};
    Expression last;
    Capture capture{.op = "traced", .inputs = inputs};
    Graph graph;
    for (const auto& [name, tensor] : inputs) operand(graph, Kind::input, name, tensor.format, tensor.shape);
    for (Index tries = 0, kind = 0; graph.size() < 9; ++tries) {
      if (tries % 200 == 0)
        kind = random.between(static_cast<Index>(Kind::constant), static_cast<Index>(Kind::product));
      Node node{.kind = static_cast<Kind>(kind),
                .format = all_formats()[random.bits() % all_formats().size()].format,
                .name = "e5m2"};
      for (Index i = random.between(0, 3); i > 0; --i)
        node.arguments.push_back(static_cast<int>(graph.size() - random.between(1, std::min(graph.size(), 4))));
      for (Index i = random.between(0, 4); i > 0; --i)
        node.integers.push_back(random.pick<Index>({-1, 0, 0, 1, 1, 2, 2, 3, 4, 6}));
      try {
        last = {&graph, graph.add(node)};
        tries = -1;
      } catch (const InputError&) {
        continue;
      }
    }
    const auto values_of = [&](Expression x) {
      Graph own;
      for (int id = 0; id <= x.id; ++id) own.add(graph[id]);
      own.expect({"out", x.id});
      capture.graph = std::make_shared<Graph>(parse_graph(to_text(own)));
      capture.outputs["out"] = drawn(x.shape(), Format::f32, [] { return 0; });
      return evaluate(recorded_call(capture)).mid.at("out");
    };
    try {
      const Tensor whole = values_of(last);
      for (Index axis = 0; axis < whole.rank() && whole.size() > 0; ++axis) {
        const Index first = random.between(0, whole.shape[axis] - 1);
        const std::vector<double> part = values_of(slice(last, axis, first, 1)).values();
        const std::vector<double> same = whole.slice(axis, first, 1).values();
        for (std::size_t i = 0; i < part.size(); ++i, ++compared)
          ASSERT_TRUE(std::abs(part[i] - same[i]) <= 1e-9 * std::abs(same[i]) || part[i] == same[i] ||
                      (std::isnan(part[i]) && std::isnan(same[i])))
              << to_text(*capture.graph);
      }
    } catch (const InputError& error) {
      EXPECT_TRUE(test::mentions(error.what(), "outside an axis"));
    }
  }
  EXPECT_GT(compared, 1000);
}

TEST(GraphFiles, KeepTheGraphAndItsConstants) {
  Random random(4);
  const Chain chain(random, false);
  Capture capture = chain.capture;
  const auto graph = std::make_shared<Graph>(*capture.graph);
  graph->constants.insert(capture.inputs.extract("w"));
  capture.graph = graph;
  const test::TemporaryFolder folder;
  for (const char* name : {"call.h5", "call.safetensors"}) {
    write_capture(capture, folder / name);
    const Capture read = read_capture(folder / name);
    EXPECT_EQ(to_text(*read.graph), to_text(*graph));
    EXPECT_EQ(judged(read, chain.by_a_kernel(31)).status, Status::pass);
  }
}

TEST(GraphFiles, AreRefusedWithTheirCause) {
  const auto refusal = [](const std::string& nodes, const std::string& outputs = R"({"out": 1})") -> std::string {
    try {
      const Tensor tensor = drawn({4}, Format::f32, [] { return 1; });
      const std::string text = R"({"nodes": [{"kind": "input", "name": "x", "integers": [4]}, )" + nodes +
                               R"(], "outputs": )" + outputs + "}";
      recorded_call({.op = "traced",
                     .inputs = {{"x", tensor}},
                     .outputs = {{"out", tensor}},
                     .graph = std::make_shared<Graph>(parse_graph(text))});
      return "";
    } catch (const InputError& error) {
      return error.what();
    }
  };
  EXPECT_EQ(refusal(R"({"kind": "exp", "of": [0]})"), "");
  EXPECT_TRUE(
      test::mentions(refusal(R"({"kind": "exp", "of": [1]})"), "node 1 of the graph: exp() needs earlier arguments"));
  EXPECT_TRUE(test::mentions(refusal(R"({"kind": "system", "of": [0]})"), "does not know 'system'"));
  EXPECT_TRUE(test::mentions(refusal(R"({"kind": "slice", "of": [0], "integers": [0, 1, 4, 1]})"),
                             "positions that the axis has"));
  EXPECT_TRUE(
      test::mentions(refusal(R"({"kind": "input", "name": "y", "integers": [4]})"), "inputs/y, which is missing"));
  EXPECT_TRUE(test::mentions(refusal(R"({"kind": "sum", "of": [0]})"), "outputs/out is [4], but the graph needs [1]"));
  EXPECT_TRUE(test::mentions(refusal(R"({"kind": "exp", "of": [0]})", "{}"), "says nothing of outputs/out"));
  EXPECT_TRUE(test::mentions(refusal(R"({"kind": "exp", "of": 0})"), "the graph is damaged"));
  EXPECT_TRUE(test::mentions(
      refusal(
          R"({"kind": "positions", "integers": [2000000000]}, {"kind": "sum", "of": [1]}, {"kind": "add", "of": [0, 2]})",
          R"({"out": 3})"),
      "the limit for operands of this size"));
}

}  // namespace
}  // namespace radiance
