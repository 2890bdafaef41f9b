// Seeded properties: right evaluations land inside the bounds, and the chunked reference is the recurrence.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "evaluations.hpp"
#include "radiance/check/judge.hpp"
#include "radiance/fixtures/fixture.hpp"
#include "radiance/fixtures/rapidcheck.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/reference/evaluate.hpp"
#include "radiance/reference/structures.hpp"
#include "radiance/reference/sums.hpp"
#include "support.hpp"

namespace radiance {
namespace {

using test::Evaluation;
using test::Term;

std::uint64_t any_seed() {
  return *rc::gen::noShrink(rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<std::uint64_t>()));
}

Call gemm_by(const Capture& capture, const Evaluation& evaluation, Rounding rounding, test::Partials partials) {
  const std::vector<double> x = capture.inputs.at("x").values();
  const std::vector<double> weight = capture.inputs.at("weight").values();
  const Tensor& out = capture.outputs.at("out");
  const Index inner = capture.inputs.at("x").shape[1];
  for (Index m = 0; m < out.shape[0]; ++m) {
    for (Index n = 0; n < out.shape[1]; ++n) {
      std::vector<Term> terms(inner);
      for (Index k = 0; k < inner; ++k)
        terms[k] = {static_cast<float>(x[m * inner + k]), static_cast<float>(weight[n * inner + k])};
      float sum = evaluation(terms, partials);
      if (capture.inputs.contains("bias")) sum += static_cast<float>(capture.inputs.at("bias").value({n}));
      out.set({m, n}, round_to(out.format, sum, rounding));
    }
  }
  return test::call_of(capture);
}

Call gemm_by(const Case& generated, const Evaluation& evaluation, Rounding rounding = Rounding::nearest_even,
             test::Partials partials = {}) {
  return gemm_by(make_fixture(generated).call.capture(), evaluation, rounding, partials);
}

// An infinite radius admits everything, so only hostile values may leave an element without a bound.
void assert_admitted(const Case& generated, const Verdict& verdict) {
  for (const Finding& finding : verdict.findings) RC_FAIL(finding.summary);
  if (generated.settings.at("values") == "hostile") return;
  const OutputSummary& output = *std::ranges::find(verdict.outputs, "out", &OutputSummary::operand);
  RC_ASSERT(output.unbounded == 0);
  RC_ASSERT(verdict.status == Status::pass || output.checked < 8);
}

RC_GTEST_PROP(Soundness, EveryF32EvaluationOfAGemmPasses, ()) {
  const Case generated = *cases_of(find_op("skinny_gemm"), {.budget = 1 << 15});
  assert_admitted(generated, judge(gemm_by(generated, Evaluation::draw(any_seed()))));
}

RC_GTEST_PROP(Soundness, EveryEvaluationWithDeclaredPartialsPasses, ()) {
  const Narrowing many_outputs{{"m", {"16"}}, {"n", {"40"}}, {"k", {"40", "256", "520", "1024"}}};
  const Case generated = *cases_of(find_op("skinny_gemm"), {.narrowing = many_outputs, .reaches_far = false});
  Random random(any_seed());
  const test::Partials partials{parse_format(generated.settings.at("dtype")).value(), random.chance(0.5)};
  const Evaluation evaluation{Evaluation::draw(random.bits()).how,
                              static_cast<std::size_t>(random.between(2, partials.in_place ? 32 : 128))};
  RC_LOG() << evaluation.splits << " splits";
  const Call call = gemm_by(generated, evaluation, Rounding::nearest_even, partials);
  // Large values overflow f16 partials, as hostile ones may.
  const bool may_overflow = partials.format == Format::f16 && generated.settings.at("values") == "large";
  assert_admitted(may_overflow ? generated.with("values", "hostile") : generated,
                  judge(call, {.recipe = "narrow-partials"}));
}

// Where nothing cancels, the running sums are large, and with equal partials they round one way.
TEST(Soundness, SplitsInPlacePassWhereNothingCancels) {
  for (const char* dtype : {"bf16", "f16"}) {
    const Capture capture = test::right_capture(std::string("skinny_gemm m=16 n=40 k=512 dtype=") + dtype);
    for (const bool are_equal : {false, true}) {
      for (const char* name : {"x", "weight"}) {
        const Tensor& tensor = capture.inputs.at(name);
        for (Index i = 0; i < tensor.size(); ++i)
          tensor.set({i / 512, i % 512}, std::abs(tensor.value({i / 512, are_equal ? 0 : i % 512})));
      }
      for (const std::size_t splits : {16, 23, 32}) {
        const Call call = gemm_by(capture, {test::Summation::sequential, splits}, Rounding::nearest_even,
                                  {parse_format(dtype).value(), true});
        const Verdict verdict = judge(call, {.recipe = "narrow-partials"});
        EXPECT_EQ(verdict.status, Status::pass) << dtype << splits << are_equal << verdict.findings.at(0).summary;
      }
    }
  }
}

RC_GTEST_PROP(Soundness, EveryF32EvaluationOfAConvolutionPasses, ()) {
  const Case generated = *cases_of(find_op("causal_conv1d_prefill"), {.budget = 1 << 12});
  const Evaluation evaluation = Evaluation::draw(any_seed());
  const Call right = test::call_of(test::right_capture(generated.text()));
  const Tensors& inputs = right.capture().inputs;
  const Tensor& out = right.capture().outputs.at("out");
  const Index taps = generated.integer("taps");
  for (Index n = 0; n < std::ssize(right.batch().sequences); ++n) {
    const Sequence& sequence = right.batch().sequences[n];
    for (Index i = 0; sequence.live() && i < sequence.tokens.count * out.shape[1]; ++i) {
      const Index token = i / out.shape[1];
      const Index channel = i % out.shape[1];
      std::vector<Term> terms;
      if (inputs.contains("bias")) terms.push_back({1, static_cast<float>(inputs.at("bias").value({channel}))});
      for (Index tap = 0; tap < taps; ++tap) {
        const Index at = token + tap - (taps - 1);
        const double z =
            at >= 0 ? inputs.at("x").value({sequence.tokens.begin + at, channel})
            : has_history(right, n)
                ? inputs.at("conv_state").value({source_slot(inputs.at("slot"), n, 1), channel, token + tap})
                : 0;
        terms.push_back({static_cast<float>(z), static_cast<float>(inputs.at("weight").value({channel, tap}))});
      }
      const float sum = evaluation(terms);
      const bool activates = generated.settings.at("activation") == "silu";
      out.set({sequence.tokens.begin + token, channel},
              activates ? sum * (1 / (1 + std::exp2(-1.442695F * sum))) : sum);
    }
  }
  assert_admitted(generated, judge(right, {.recipe = "plain"}));
}

// Each function, at the limit of its documented error in either direction, on a value anywhere in its argument's ball.
RC_GTEST_PROP(Soundness, FunctionsHoldTheirWorstFastIntrinsic, ()) {
  Random random(any_seed());
  const auto off = [&](double value, double ulps) {
    return static_cast<float>(value + random.sign() * (ulps - 0.5) * ulp(Format::f32, value));
  };
  const auto fast_exp = [&](float x) {
    return x < -87.3366F ? 0 : x > 88.723F ? HUGE_VALF : off(std::exp(double{x}), 2 + std::floor(std::abs(1.173 * x)));
  };
  const auto fast_log = [&](float x) {
    return x <= 2 ? static_cast<float>(std::log(double{x}) + random.sign() * 0x1.7p-22) : off(std::log(double{x}), 3);
  };
  const auto fast_divide = [&](float x, float y) { return y > 0x1p126F ? 0 : off(double{x} / y, 2.5); };
  for (int i = 0; i < 300; ++i) {
    const auto x = static_cast<float>(random.normal() * random.pick<double>({1e-3, 1, 8, 50}));
    const Balls ball = Balls::allocate(1, 1);
    ball.radius[0] = random.pick<double>({0, 1e-6, 1e-3, 0.2});
    ball.mid[0] = x + random.sign() * ball.radius[0];
    // A radius must also be of use: at most a few times what the argument's own moves the result.
    const auto holds = [&](const Balls& result, float value) {
      const double useful = (4 * ball.radius[0] + 1e-3) * (std::abs(result.mid[0]) + 1);
      return std::abs(value - result.mid[0]) <= result.radius[0] && result.radius[0] <= useful;
    };
    if (x < 88) RC_ASSERT(holds(exp(ball), fast_exp(x)));
    if (x > 88.73) RC_ASSERT(exp(ball).radius[0] == HUGE_VAL);
    RC_ASSERT(holds(sigmoid(ball), fast_divide(1, 1 + fast_exp(-x))));
    RC_ASSERT(holds(silu(ball), fast_divide(x, 1 + fast_exp(-x))));
    RC_ASSERT(holds(softplus(ball), x > 20 ? x : fast_log(1 + fast_exp(x))));
    RC_ASSERT(holds(softplus(ball), std::max(x, 0.0F) + fast_log(1 + fast_exp(-std::abs(x)))));
    if (x <= 0) continue;
    ball.radius[0] *= x;
    ball.mid[0] = x + random.sign() * ball.radius[0];
    const Balls root = rsqrt(ball);
    RC_ASSERT(std::abs(fast_divide(1, off(std::sqrt(double{x}), 2)) - root.mid[0]) <= root.radius[0]);
    RC_ASSERT(root.radius[0] <= (ball.radius[0] / x + 1e-6) * root.mid[0]);
  }
}

RC_GTEST_PROP(Prefill, TheChunkedReferenceIsTheTokenByTokenRecurrence, ()) {
  const Case generated = *cases_of(find_op("gdn_prefill"), {.budget = 1 << 15});
  const Call call = make_fixture(generated).call;
  const Tensors& inputs = call.capture().inputs;
  const Tensors reference = evaluate(call, {{"chunked"}}).mid;
  const Index keys = generated.integer("key_size");
  const Index values = generated.integer("value_size");
  const Index heads = inputs.at("v").shape[1];
  const double scale = parse_real(call.param_or("scale", ""), "scale");
  const auto [q, k, v, g, beta] = std::tuple(inputs.at("q").values(), inputs.at("k").values(), inputs.at("v").values(),
                                             inputs.at("g").values(), inputs.at("beta").values());
  double error = 0;
  double size = 1;
  const auto compare = [&](double expected, double got) {
    error = std::isnan(got) ? HUGE_VAL : std::max(error, std::abs(got - expected));
    size = std::max(size, std::abs(expected));
  };
  for (Index i = 0; i < std::ssize(call.batch().sequences) * heads * values; ++i) {
    const auto [n, head, row] = std::tuple(i / values / heads, i / values % heads, i % values);
    std::vector<double> state(keys);
    if (inputs.contains("initial_state"))
      state = inputs.at("initial_state").select(0, n).select(0, head).select(0, row).values();
    const Span tokens = call.batch().sequences[n].tokens;
    for (Index t = tokens.begin; t < tokens.end(); ++t) {
      const Index gate = t * heads + head;
      const Index key = gate / generated.integer("ratio") * keys;
      for (double& element : state) element *= std::exp(g[gate]);
      const double update =
          beta[gate] * (v[gate * values + row] - std::inner_product(state.begin(), state.end(), &k[key], 0.0));
      for (Index j = 0; j < keys; ++j) state[j] += update * k[key + j];
      compare(scale * std::inner_product(state.begin(), state.end(), &q[key], 0.0),
              reference.at("out").value({t, head, row}));
    }
    for (Index j = 0; j < keys; ++j) compare(state[j], reference.at("final_state").value({n, head, row, j}));
  }
  RC_ASSERT(error <= 1e-10 * size);
}

// Recorded inputs cannot be chosen, so these must be caught on ordinary values, where the proven bound is far too wide.
class LongSum : public ::testing::TestWithParam<const char*> {
 protected:
  Case generated = parse_case(find_op("skinny_gemm"), GetParam());
  Evaluation split{test::Summation::sequential, 8};
};

TEST_P(LongSum, PassesWithF32Partials) { EXPECT_EQ(judge(gemm_by(generated, split)).status, Status::pass); }

TEST_P(LongSum, FailsWithBf16Partials) {
  const Call call = gemm_by(generated, split, Rounding::nearest_even, {Format::bf16});
  EXPECT_TRUE(judge(call).is_wrong());
}

// The noise of bf16 partials is only twice that of 32 f16 splits in place, so this takes thousands of outputs.
TEST_P(LongSum, AdmitsDeclaredPartialsOnlyInItsOwnFormat) {
  const Call call = gemm_by(generated.with("n", "256"), split, Rounding::nearest_even, {Format::bf16});
  const bool are_its_own = generated.settings.at("dtype") == "bf16";
  EXPECT_EQ(judge(call, {.recipe = "narrow-partials"}).status, are_its_own ? Status::pass : Status::fail);
}

TEST_P(LongSum, PassesWithDeclaredPartialsOfAnyCount) {
  const Format format = parse_format(generated.settings.at("dtype")).value();
  for (const auto& [splits, in_place] : {std::pair{2, false}, {200, false}, {3, true}, {32, true}}) {
    const Evaluation evaluation{test::Summation::sequential, static_cast<std::size_t>(splits)};
    const Call call = gemm_by(generated, evaluation, Rounding::nearest_even, {format, in_place});
    EXPECT_EQ(judge(call, {.recipe = "narrow-partials"}).status, Status::pass) << splits << in_place;
  }
}

TEST_P(LongSum, KeepsItsPowerWithABias) {
  const Case biased = generated.with("bias", "yes");
  EXPECT_EQ(judge(gemm_by(biased, split)).status, Status::pass);
  EXPECT_EQ(judge(gemm_by(biased, split, Rounding::toward_zero)).status, Status::coarse);
}

TEST_P(LongSum, FailsWithATruncatedOutput) {
  const Call call = gemm_by(generated, split, Rounding::toward_zero);
  EXPECT_EQ(judge(call).status, Status::coarse);
  EXPECT_EQ(judge(call, {.recipe = "truncate"}).status, Status::pass);
}

INSTANTIATE_TEST_SUITE_P(Gemm, LongSum,
                         ::testing::Values("skinny_gemm m=8 n=24 k=5120", "skinny_gemm m=8 n=24 k=16384",
                                           "skinny_gemm m=8 n=24 k=2048 dtype=f16",
                                           "skinny_gemm m=8 n=24 k=16384 dtype=f16"));

}  // namespace
}  // namespace radiance
