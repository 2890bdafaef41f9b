// A first pass in f32 may save time, but must change no verdict.
#include <gtest/gtest.h>

#include <cmath>

#include "radiance/check/judge.hpp"
#include "radiance/fixtures/generate.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/reference/enclosures.hpp"
#include "radiance/reference/evaluate.hpp"
#include "radiance/reference/screen.hpp"
#include "radiance/reference/sums.hpp"
#include "support.hpp"

namespace radiance {
namespace {

// Values of one kind in a 16-bit format.
Tensor hostile_values(Random& random, Format format, Index rows, Index columns) {
  const double reach = format == Format::f16 ? 15 : 126;
  const double scale = std::exp2(random.pick<double>({0, 0, 0, 3, 6, -8, -reach, reach / 2, reach - 1}));
  const double spread = random.pick<double>({0, 0, 4, reach});
  const bool one_sign = random.chance(0.2);
  const bool has_specials = random.chance(0.1);
  std::vector<double> values(rows * columns);
  for (double& value : values) {
    value = scale * std::exp2(-spread * random.uniform()) * (one_sign ? random.uniform(1, 2) : random.normal());
    if (has_specials && random.chance(0.01)) value = random.pick<double>({0, NAN, HUGE_VAL, -HUGE_VAL});
  }
  return Tensor::from_values(format, {rows, columns}, values);
}

Tile tile_of(const Tensor& tensor) { return cut(tensor, Operand{}(all, all)); }

TEST(FirstPass, EnclosuresHoldTheirBalls) {
  Index finite = 0;
  for (std::uint64_t seed = 0; seed < 400; ++seed) {
    Random random(seed);
    const Format format = random.chance(0.5) ? Format::bf16 : Format::f16;
    const Narrow to{format, random.chance(0.5) ? Rounding::nearest_even : Rounding::ties_away};
    const auto products = random.chance(0.5) ? std::optional(to) : std::nullopt;
    const auto draw = [&](Index rows, Index columns) {
      return load(tile_of(hostile_values(random, format, rows, columns)));
    };
    const Balls window = draw(7, 37);
    const Balls weights = draw(4, 37);
    const Balls offsets = random.chance(0.5) ? draw(1, 37) : Balls();
    const Balls scales = rsqrt(row_sums_of_squares(draw(4, 128)));
    const auto formulas = [&](const auto& x, const auto& w, const auto& bias, const auto& scale) {
      const auto sums = convolve(x, w, bias, products, seed % 2 == 0 ? 0 : 3);
      return std::vector{sums,
                         silu(x),
                         sigmoid(sums),
                         narrow(silu(sums), to),
                         narrow(w * scale, to) * w * silu(w),
                         w * scale * w * silu(w),
                         sigmoid(w) * scale,
                         w * scale + sums};
    };
    const auto balls = formulas(window, weights, offsets, scales);
    const auto enclosures = formulas(enclose(window), enclose(weights), enclose(offsets), enclose(scales));
    for (std::size_t formula = 0; formula < balls.size(); ++formula) {
      const Balls& ball = balls[formula];
      const Enclosures& around = enclosures[formula];
      for (Index i = 0; i < ball.size(); ++i) {
        const Index place = i / ball.columns * around.pitch + i % ball.columns;
        const double radius = around.radius != nullptr
                                  ? around.radius[place]
                                  : around.relative * std::abs(around.mid[place]) + around.absolute;
        if (!std::isfinite(around.mid[place] + radius)) continue;
        ++finite;
        ASSERT_LE(std::abs(ball.mid[i] - around.mid[place]) + ball.radius[i], radius)
            << "seed " << seed << ", formula " << formula << ", midpoint " << ball.mid[i];
      }
    }
  }
  EXPECT_GT(finite, 100'000);
}

TEST(FirstPass, EnclosuresHoldTheErrorFunctionAndItsAllowance) {
  std::vector<double> points;
  for (Index i = -8000; i < 8000; ++i) points.push_back(static_cast<double>(i) / 997);
  const Balls x = load(tile_of(Tensor::from_values(Format::f32, {1, std::ssize(points)}, points)));
  const Enclosures around = erf(enclose(x));
  for (Index i = 0; i < x.size(); ++i)
    ASSERT_LE(std::abs(std::erf(x.mid[i]) - around.mid[i]) + 16 * 0x1p-24, around.radius[i]) << x.mid[i];
}

// Outputs are moved to the edge of the typical radius, and past it. What the first pass accepts must be within.
TEST(FirstPass, RoughDotsAcceptOnlyTypicalOutputs) {
  Index accepted = 0;
  Index refused = 0;
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    Random random(seed);
    const Format format = random.chance(0.5) ? Format::bf16 : Format::f16;
    const Index length = random.pick<Index>({256, 300, 1024, 2999});
    const Tensor x = hostile_values(random, format, random.between(1, 7), length);
    const Tensor weight = hostile_values(random, format, random.pick<Index>({1, 2, 19}), length);
    LongDot dot(x.shape[0], weight.shape[0], {});
    for (Index first = 0; first < length; first += LongDot::stretch) {
      const auto part = [&](const Tensor& rows) {
        return load(tile_of(rows.slice(1, first, std::min(LongDot::stretch, length - first))));
      };
      dot.add(part(x), part(weight));
    }
    const Balls truth = dot.total();
    for (const double share : {0.0, 0.02, 0.3, 0.9, 1.05, -1.05}) {
      // f32 outputs show every error, where 16 bits would round most away.
      const Narrow to{Format::f32};
      const Balls observed = accepted_values(truth.mid, nullptr, truth.size(), to).slice({1, 1});
      const Index moved = random.between(0, truth.size() - 1);
      observed.mid[moved] = round_to(to.format, truth.mid[moved] + share * truth.typical[moved]);
      const Balls outputs = observed.reshaped(truth.rows, truth.columns);
      const std::optional<Screen> rough = screen_rough_dots(tile_of(x), tile_of(weight), {}, outputs, to);
      ++(rough ? accepted : refused);
      if (!rough) continue;
      const Screen exact = screen(outputs, truth, to, true);
      ASSERT_EQ(exact.outside + exact.unbounded, 0) << seed;
      ASSERT_EQ(exact.inexact, rough->inexact) << seed;
      ASSERT_GE(exact.telling, rough->telling) << seed;
      ASSERT_GE(screen(outputs, truth, {to.format, Rounding::toward_zero}, true).misrounded, rough->untruncated);
      ASSERT_TRUE(find_stragglers(outputs, truth, to).values.empty()) << seed;
    }
  }
  EXPECT_GT(accepted, 200);
  EXPECT_GT(refused, 600);
}

TEST(FirstPass, RoughReadOutsAcceptOnlyWhatTheirBallsDo) {
  Index accepted = 0;
  for (std::uint64_t seed = 0; seed < 1000; ++seed) {
    Random random(seed);
    const Format format = random.chance(0.5) ? Format::bf16 : Format::f16;
    const Index tokens = random.pick<Index>({1, 2, 16});
    const Index keys = random.pick<Index>({1, 3, 64});
    const Tensor queries = hostile_values(random, format, tokens, keys);
    const Tensor state = hostile_values(random, format, 5, keys);
    const Tensor values = hostile_values(random, format, tokens, 5);
    const Balls sums = -load(tile_of(hostile_values(random, format, tokens, 1)));
    const Balls products = lower_products(load(tile_of(queries)), load(tile_of(queries)));
    const auto rounding = random.chance(0.5) ? std::optional(Narrow{format}) : std::nullopt;
    const ReadOut terms{
        tile_of(queries),  tile_of(state), tile_of(values), exp(sums), decayed_triangle(products, sums, 0, rounding),
        Balls::scalar(0.3)};
    const Balls recalled = matrix_product(load(terms.queries), load(terms.state), Transpose::right) * terms.gates;
    const Balls truth = matrix_product(terms.scores, load(terms.values), Transpose::neither, &recalled) * terms.scale;
    for (const double share : {0.0, 0.1, 0.9, 1.02, -1.02}) {
      std::vector<double> outputs(truth.mid, truth.mid + truth.size());
      const Index moved = random.between(0, truth.size() - 1);
      outputs[moved] += share * truth.radius[moved];
      const Tensor observed = Tensor::from_values(Format::f32, {tokens, 5}, outputs);
      if (!screen_rough_read_out(terms, tile_of(observed), {Format::f32})) continue;
      ++accepted;
      const Screen exact = screen(load(tile_of(observed)), truth, {Format::f32}, true);
      ASSERT_EQ(exact.outside + exact.unbounded, 0) << seed;
    }
  }
  EXPECT_GT(accepted, 200);
}

struct Family {
  const char* op;
  Narrowing narrowing;
  bool has_exact_figures;
  double legal_share = 1;  ///< Of the proven radius, that a right kernel may use everywhere.
};

class FirstPassOf : public ::testing::TestWithParam<Family> {
 protected:
  // Right outputs; some at the edges of their intervals; a few or many past them; and all truncated.
  static Capture disturbed(const Capture& right, Index way, Random random) {
    Capture capture = right;
    if (way == 0) return capture;
    const Call call = test::call_of(right);
    const Evaluation truth =
        evaluate(call, parse_recipe(call.op(), call.op().recipes.empty() ? "plain" : call.op().recipes[0]));
    const std::string name = capture.outputs.contains("out") ? "out" : capture.outputs.contains("v") ? "v" : "q";
    Tensor& out = capture.outputs.at(name);
    std::vector<double> values = out.values();
    const std::vector<double> mid = truth.mid.at(name).values();
    const std::vector<double> radius = truth.radius.at(name).values();
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!std::isfinite(mid[i])) continue;
      // A noise envelope has no radius.
      const double reach = std::isfinite(radius[i]) ? radius[i] : 4 * std::abs(mid[i]);
      if (way == 1) values[i] = mid[i] + random.sign() * reach * GetParam().legal_share;
      if (way == 2 && random.chance(2.0 / static_cast<double>(values.size())))
        values[i] = mid[i] + random.sign() * (reach + ulp(out.format, mid[i]));
      if (way == 3) values[i] = mid[i] + random.normal() * ulp(out.format, mid[i]) / 2;
      if (way == 4) values[i] = round_to(out.format, mid[i], Rounding::toward_zero);
    }
    out = Tensor::from_values(out.format, out.shape, values);
    return capture;
  }

  static void expect_alike(const Verdict& quick, const Verdict& full) {
    EXPECT_EQ(std::tie(quick.status, quick.basis, quick.recipe, quick.notes),
              std::tie(full.status, full.basis, full.recipe, full.notes));
    ASSERT_EQ(quick.findings.size(), full.findings.size());
    for (std::size_t i = 0; i < full.findings.size(); ++i) {
      EXPECT_EQ(quick.findings[i].kind, full.findings[i].kind);
      EXPECT_EQ(quick.findings[i].count, full.findings[i].count);
    }
    for (std::size_t i = 0; GetParam().has_exact_figures && i < full.outputs.size(); ++i) {
      const OutputSummary& left = quick.outputs[i];
      const OutputSummary& right = full.outputs[i];
      EXPECT_EQ(std::tie(left.misrounded, left.unbounded, left.ulps),
                std::tie(right.misrounded, right.unbounded, right.ulps));
      EXPECT_NEAR(left.margin, right.margin, 1e-6);
    }
  }
};

TEST_P(FirstPassOf, GivesTheVerdictOfTheFullPath) {
  GenerateOptions options{.narrowing = GetParam().narrowing, .budget = 1 << 14, .reaches_far = false};
  options.narrowing["dtype"] = {"bf16", "f16"};
  Index passes = 0;
  for (Index index = 0; index < 12; ++index) {
    options.narrowing["values"] = {index % 4 == 0 ? "ordinary" : "hostile"};
    const std::string line = generate_case(find_op(GetParam().op), 1, index, options).text();
    const Capture right = test::right_capture(line);
    for (Index way = 0; way < 5; ++way) {
      SCOPED_TRACE(line + ", way " + std::to_string(way));
      const Call call = test::call_of(disturbed(right, way, Random(index)));
      const Verdict full = judge(call, {.first_passes = false});
      expect_alike(judge(call), full);
      passes += full.status == Status::pass ? 1 : 0;
    }
  }
  EXPECT_GE(passes, 12);
  EXPECT_LE(passes, 56);
}

TEST(FirstPass, OfArgmaxGivesTheVerdictOfTheFullPath) {
  const GenerateOptions options{.budget = 1 << 14, .reaches_far = false};
  Index failures = 0;
  for (Index index = 0; index < 60; ++index) {
    const std::string line = generate_case(find_op("argmax"), 1, index, options).text();
    Capture capture = test::right_capture(line);
    Tensor& choices = capture.outputs.at("index") = capture.outputs.at("index").clone();
    if (index % 3 > 0) choices.set({index % choices.size()}, static_cast<double>(index % 7 - 1));
    const Verdict quick = judge(test::call_of(capture));
    const Verdict full = judge(test::call_of(capture), {.first_passes = false});
    EXPECT_EQ(quick.status, full.status) << line;
    failures += full.is_wrong() ? 1 : 0;
  }
  EXPECT_GT(failures, 20);
}

TEST(FirstPass, OfARouterRejectsNothingThatTheFullPathAccepts) {
  for (const auto& [gain, status] :
       {std::pair{1.0, Status::pass}, {1 + 0x1p-15, Status::pass}, {1.001, Status::fail}}) {
    const Capture capture = test::right_capture("moe_route tokens=5 experts=256 k=8");
    const Tensor& weights = capture.outputs.at("weights");
    weights.set({3, 1}, weights.value({3, 1}) * gain);
    EXPECT_EQ(judge(test::call_of(capture)).status, status) << gain;
    EXPECT_EQ(judge(test::call_of(capture), {.first_passes = false}).status, status) << gain;
  }
}

TEST(FirstPass, OfQuantisedExpertsGivesTheVerdictOfTheFullPath) {
  for (const char* scheme :
       {"w_dtype=e4m3fn w_block=128x128", "w_dtype=i8 w_block=row dtype=f16",
        "w_dtype=e2m1x2 w_block=1x32 w_scale_dtype=e8m0", "w_dtype=u4x2 w_block=1x32 w_scale_dtype=dtype"}) {
    for (const double gain : {1.0, 1.002, 1.03}) {
      const Capture capture =
          test::right_capture(std::string("moe_experts tokens=9 experts=3 k=2 hidden=640 expert_width=192 ") + scheme);
      const Tensor& out = capture.outputs.at("out");
      for (Index i = 0; i < 640; ++i) out.set({4, i}, out.value({4, i}) * gain);
      const Verdict full = judge(test::call_of(capture), {.first_passes = false});
      EXPECT_EQ(judge(test::call_of(capture)).status, full.status) << scheme << ", gain " << gain;
      EXPECT_EQ(full.is_wrong(), gain > 1.01) << scheme << ", gain " << gain;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Catalogue, FirstPassOf,
    ::testing::Values(
        Family{"causal_conv1d_prefill", {{"channels", {"100", "300"}}, {"lengths", {"70", "33,40"}}}, true},
        Family{"gated_rmsnorm", {{"channels", {"128", "200"}}, {"rows", {"40", "150"}}}, true},
        Family{"l2norm", {{"channels", {"128", "200"}}, {"rows", {"40", "150"}}}, true},
        Family{"rmsnorm", {{"channels", {"200", "5000"}}, {"tokens", {"2", "40"}}, {"residual", {"no"}}}, true},
        Family{"act_and_mul", {{"channels", {"200", "5000"}}, {"tokens", {"1", "40"}}}, true},
        Family{"act_and_mul", {{"channels", {"200"}}, {"tokens", {"40"}}, {"activation", {"gelu", "gelu_tanh"}}}, true},
        Family{"rope",
               {{"head_size", {"128"}},
                {"rotary", {"64", "128"}},
                {"sections", {"none"}},
                {"tokens", {"140"}},
                {"query_heads", {"3"}},
                {"kv_heads", {"1"}}},
               true},
        Family{"qk_norm_rope",
               {{"head_size", {"128", "256"}},
                {"rotary", {"64", "128"}},
                {"style", {"neox"}},
                {"sections", {"none"}},
                {"tokens", {"140"}},
                {"query_heads", {"1", "3"}},
                {"kv_heads", {"2"}}},
               true},
        Family{"merge_attention_states",
               {{"parts", {"2"}}, {"head_size", {"128"}}, {"tokens", {"40"}}, {"query_heads", {"3"}}},
               true},
        Family{"gdn_kkt_solve",
               {{"key_size", {"64"}}, {"key_heads", {"2"}}, {"ratio", {"3"}}, {"lengths", {"70"}}},
               false},
        Family{"gdn_conv_prep", {{"key_size", {"16"}}, {"value_size", {"128"}}, {"lengths", {"70"}}}, true},
        Family{"skinny_gemm", {{"m", {"1", "5"}}, {"n", {"130"}}, {"k", {"2048", "2100"}}}, false, 1e-3},
        Family{"scaled_gemm", {{"m", {"1", "5"}}, {"n", {"130"}}, {"k", {"2048", "2112"}}}, false, 1e-3},
        Family{"int4_gemm", {{"m", {"1", "5"}}, {"n", {"130"}}, {"k", {"2048", "2112"}}}, false, 1e-3},
        Family{"gdn_chunk_o",
               {{"key_size", {"32", "50"}},
                {"value_size", {"128"}},
                {"key_heads", {"2"}},
                {"ratio", {"2"}},
                {"lengths", {"135"}},
                {"out_dtype", {"dtype"}}},
               false},
        Family{"gdn_prefill", {{"key_size", {"32"}}, {"value_size", {"24"}}, {"lengths", {"130"}}}, false, 1e-3}),
    [](const auto& test) {
      return test.param.op + std::string(test.param.narrowing.contains("activation") ? "_gelu" : "");
    });

}  // namespace
}  // namespace radiance
