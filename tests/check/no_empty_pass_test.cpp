// A pass must rest on bounds that could have failed, whatever the inputs and the recipe.
#include <algorithm>
#include <cmath>

#include "radiance/check/judge.hpp"
#include "radiance/check/report.hpp"
#include "radiance/core/recipe.hpp"
#include "radiance/fixtures/generate.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/reference/evaluate.hpp"
#include "support.hpp"

namespace radiance {
namespace {

using test::call_of;
using test::mentions;
using test::right_capture;

Status status_of(const Capture& capture, const std::string& recipe = "") {
  return judge(call_of(capture), {.recipe = recipe}).status;
}

std::string text_of(const Capture& capture, const std::string& recipe = "") {
  return to_text(Result{.subject = "call", .recorded = true, .verdict = judge(call_of(capture), {.recipe = recipe})});
}

void change(const Tensor& tensor, const std::function<double(double)>& function) {
  std::vector<double> values = tensor.values();
  std::ranges::transform(values, values.begin(), function);
  copy_elements(Tensor::from_values(tensor.format, tensor.shape, values), tensor);
}

void fill(const Tensor& tensor, double value) {
  change(tensor, [=](double) { return value; });
}

// Each output becomes the reference's value times `gain`, rounded as asked.
void recompute(Capture& capture, double gain = 1, Rounding rounding = Rounding::nearest_even) {
  const Call call = call_of(capture);
  for (const auto& [name, exact] : evaluate(call, parse_recipe(call.op(), call.op().recipes[0])).mid) {
    const Format format = capture.outputs.at(name).format;
    change(exact, [&](double value) { return round_to(format, value * (name == "out" ? gain : 1), rounding); });
    capture.outputs[name] = Tensor::from_values(format, exact.shape, exact.values());
  }
}

TEST(Inconclusive, GoesByTheShareOfElementsWithNoBound) {
  for (const Index huge_rows : {3, 7}) {
    const Capture capture = right_capture("l2norm rows=8 channels=512");
    fill(capture.inputs.at("x").slice(0, 0, huge_rows), 1e30);
    fill(capture.outputs.at("out").slice(0, 0, huge_rows), 123);
    EXPECT_EQ(status_of(capture), huge_rows > 4 ? Status::inconclusive : Status::pass);
  }
}

TEST(Inconclusive, IsDecidedForEachOutput) {
  Capture capture = right_capture("gdn_gating tokens=8 value_heads=4");
  fill(capture.inputs.at("a"), NAN);
  EXPECT_TRUE(mentions(text_of(capture), "32 of the 32 computed elements of g"));
}

TEST(Inconclusive, IsNotLiftedByACopiedState) {
  for (const std::string dtype : {"dtype", "f32"}) {
    Capture capture = right_capture("causal_conv1d_prefill channels=8 taps=4 lengths=9 conv_state_dtype=" + dtype);
    fill(capture.inputs.at("weight"), 0);
    fill(capture.outputs.at("out"), 0);
    EXPECT_EQ(status_of(capture), Status::inconclusive);
  }
}

TEST(Inconclusive, SparesOutputsThatAreRightlyMostlyZero) {
  EXPECT_EQ(status_of(right_capture("gdn_kkt key_size=16 lengths=3")), Status::pass);
  // All features but one cancel.
  Capture capture = right_capture("skinny_gemm m=2 n=8 k=64");
  for (Index k = 0; k < 64; ++k) {
    const Index pair = k / 2;
    for (Index m = 0; m < 2; ++m) capture.inputs.at("x").set({m, k}, std::exp(0.3 * static_cast<double>(pair - 20)));
    for (Index n = 0; n < 8; ++n) capture.inputs.at("weight").set({n, k}, n > 0 && k % 2 == 1 ? -0.3 : 0.3);
  }
  recompute(capture);
  EXPECT_EQ(status_of(capture), Status::pass);
}

TEST(Inconclusive, CountsBoundsThatOutgrowTheSignal) {
  Capture capture = right_capture("skinny_gemm m=8 n=32 k=2048");
  EXPECT_EQ(status_of(capture, "narrow-accumulator"), Status::inconclusive);
}

constexpr std::string_view prefill = "gdn_prefill key_size=64 value_size=32 key_heads=3 ratio=2 lengths=300 scale=1";

TEST(OneNan, DoesNotFailARightPrefill) {
  for (const char* name : {"q", "k", "v", "g", "beta"}) {
    for (const double bad : {double{NAN}, -HUGE_VAL}) {
      Capture capture = right_capture("gdn_prefill key_size=32 value_size=32 lengths=130");
      const Tensor& input = capture.inputs.at(name);
      input.set(input.rank() == 3 ? Shape{100, 0, 0} : Shape{100, 0}, bad);
      recompute(capture);
      const Verdict verdict = judge(call_of(capture));
      EXPECT_FALSE(verdict.is_wrong()) << name << bad << text_of(capture);
      EXPECT_GT(verdict.outputs.at(0).unbounded, 0) << name << bad;
    }
  }
}

// The error has no direction, and is too small for the limits of a row. Only its tiles and its head show it.
TEST(OneNan, HidesNoNoiseInTheRestOfItsHead) {
  for (const auto& [name, token] : {std::pair{"q", Index{5}}, {"k", 319}}) {
    Capture capture = right_capture("gdn_prefill key_size=64 value_size=64 lengths=320");
    capture.inputs.at(name).set({token, 0, 0}, NAN);
    recompute(capture);
    Random random(1);
    const Tensor noisy = capture.outputs.at("out").slice(0, 0, token == 5 ? 64 : 256);
    change(noisy, [&](double value) { return value * (1 + (token == 5 ? 0.02 : 0.0085) * random.sign()); });
    EXPECT_EQ(status_of(capture), Status::fail) << name;
  }
}

TEST(OneNan, InAValueHidesNoOtherColumn) {
  for (const std::string name : {"v", "initial_state"}) {
    Capture capture = right_capture("gdn_prefill key_size=32 value_size=32 lengths=130 initial_state=yes");
    capture.inputs.at(name).set(name == "v" ? Shape{0, 0, 7} : Shape{0, 0, 7, 3}, NAN);
    recompute(capture);
    const Verdict verdict = judge(call_of(capture));
    EXPECT_EQ(verdict.status, Status::pass);
    EXPECT_EQ(verdict.outputs.at(0).unbounded, 130);
    EXPECT_EQ(verdict.outputs.at(1).unbounded, 32);
    fill(capture.outputs.at("out").select(2, 8), 0);
    EXPECT_TRUE(mentions(text_of(capture), "value 8"));
  }
}

// A chunked kernel may make NaNs of the earlier tokens of a chunk, but no other numbers.
TEST(OneNan, HidesNoEarlierToken) {
  Capture capture = right_capture("gdn_prefill key_size=32 value_size=32 key_heads=3 lengths=130");
  for (const char* name : {"q", "k", "v"}) fill(capture.inputs.at(name).select(0, 100).select(0, 0), NAN);
  recompute(capture);
  for (const Index token : {10, 99}) {
    const Tensor row = capture.outputs.at("out").select(0, token).select(0, 0);
    fill(row, 1);
    EXPECT_EQ(status_of(capture), Status::fail) << token;
    fill(row, NAN);
    EXPECT_EQ(status_of(capture), Status::pass) << token;
  }
}

TEST(OneNan, HidesNoGain) {
  Capture capture = right_capture(prefill);
  for (Index token = 0; token < 300; token += 64) capture.inputs.at("q").set({token, token % 3, 0}, NAN);
  recompute(capture, 1.003);
  EXPECT_TRUE(mentions(text_of(capture), "too large"));
}

TEST(OneNan, HidesNoStateThatPassedThroughBf16) {
  Capture capture = right_capture("gdn_prefill key_size=64 value_size=32 ratio=3 lengths=70");
  capture.inputs.at("g").set({3, 0}, NAN);
  recompute(capture);
  const Tensor& state = capture.outputs.at("final_state");
  change(state, [](double value) { return round_to(Format::bf16, value); });
  EXPECT_TRUE(mentions(text_of(capture), "every value is a bf16"));
}

TEST(OneNan, HidesNoTruncation) {
  Capture capture = right_capture("skinny_gemm m=4 n=64 k=32768 dtype=f16");
  for (const char* name : {"x", "weight"})
    change(capture.inputs.at(name), [](double value) { return std::abs(value); });
  for (Index n = 0; n < 64; ++n)
    change(capture.inputs.at("weight").select(0, n), [=](double value) { return value / static_cast<double>(n + 1); });
  capture.inputs.at("x").set({0, 0}, NAN);
  recompute(capture, 1, Rounding::toward_zero);
  EXPECT_TRUE(mentions(text_of(capture), "the output is truncated"));
}

TEST(Truncate, AdmitsTruncationButNoGain) {
  Capture capture = right_capture(prefill);
  recompute(capture, 1, Rounding::toward_zero);
  EXPECT_EQ(status_of(capture), Status::coarse);
  EXPECT_EQ(status_of(capture, "chunked+truncate"), Status::pass);
  for (const Rounding rounding : {Rounding::nearest_even, Rounding::toward_zero}) {
    recompute(capture, 1.003, rounding);
    EXPECT_TRUE(judge(call_of(capture), {.recipe = "chunked+truncate"}).is_wrong());
  }
  recompute(capture, 1.003);
  EXPECT_EQ(status_of(capture), Status::fail);
  EXPECT_FALSE(mentions(text_of(capture), "truncated"));
}

TEST(StricterRecipe, FindsAnErrorThatItsOwnBoundIsTooWideFor) {
  Capture capture = right_capture("gdn_prefill key_size=128 value_size=16 lengths=2000 decay=none");
  EXPECT_EQ(status_of(capture, "plain"), Status::pass);
  change(capture.outputs.at("out").slice(0, 1900, 100), [](double value) { return value * 1.03; });
  EXPECT_EQ(status_of(capture, "plain"), Status::fail);
}

class StricterRecipeOf : public ::testing::TestWithParam<const Op*> {};

// Outputs are moved as far as a recipe's own proven radius lets them, or by a gain.
TEST_P(StricterRecipeOf, NeverAcceptsMore) {
  const Op& op = *GetParam();
  std::vector<std::string> pinned = op.recipes;
  if (!contains(pinned, "plain")) pinned.emplace_back("plain");
  GenerateOptions options{.budget = 1 << 14, .reaches_far = false};
  // Only a long scan lets a proven bound grow past the noise.
  if (op.name == "gdn_prefill") options.narrowing = {{"lengths", {"9", "600"}}, {"key_size", {"128"}}};
  Index passes = 0;
  for (Index index = 0; index < 24; ++index) {
    Random random(index);
    const std::string line = generate_case(op, 2, index, options).text();
    const std::string recipe = index % 2 == 0 ? "plain" : random.pick(pinned);
    Capture capture = right_capture(line);
    const Evaluation truth = evaluate(call_of(capture), parse_recipe(op, recipe));
    const double share = random.pick<double>({0, 0.02, 0.9});
    const double gain = index % 3 > 0 ? 1 : random.pick<double>({1 + 1e-6, 1.004});
    for (auto& [name, output] : capture.outputs) {
      std::vector<double> values = output.values();
      const std::vector<double> mid = truth.mid.at(name).values();
      const std::vector<double> radius = truth.radius.at(name).values();
      for (std::size_t i = 0; i < values.size(); ++i) {
        if (radius[i] > 0 && std::isfinite(mid[i] + radius[i])) values[i] = gain * mid[i] + share * radius[i];
      }
      output = Tensor::from_values(output.format, output.shape, values);
    }
    if (const Status pinned_status = status_of(capture, recipe);
        pinned_status == Status::fail || pinned_status == Status::coarse)
      continue;
    ++passes;
    SCOPED_TRACE(line + " as " + recipe);
    EXPECT_NE(status_of(capture), Status::fail);
    for (const std::string looser : {"flush-f16", "rdna3", "narrow-partials", "narrow-accumulator", "chunked"}) {
      if (std::ranges::count(op.steps, looser, &StepSpec::name) +
              std::ranges::count(common_steps(), looser, &StepSpec::name) ==
          0)
        continue;
      EXPECT_NE(status_of(capture, recipe + "+" + looser), Status::fail) << looser;
    }
  }
  EXPECT_GE(passes, 3);
}

INSTANTIATE_TEST_SUITE_P(Catalogue, StricterRecipeOf, ::testing::ValuesIn(all_ops()),
                         [](const auto& test) { return test.param->name; });

}  // namespace
}  // namespace radiance
