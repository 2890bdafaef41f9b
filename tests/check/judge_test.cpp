#include "radiance/check/judge.hpp"

#include <omp.h>

#include <algorithm>
#include <cmath>

#include "radiance/check/report.hpp"
#include "radiance/fixtures/generate.hpp"
#include "radiance/reference/catalog.hpp"
#include "support.hpp"

namespace radiance {
namespace {

using test::call_of;
using test::mentions;
using test::right_capture;

constexpr std::string_view conv = "causal_conv1d_prefill channels=40 taps=4 lengths=5,2p,9f extra_rows=2 spare_slots=1";

void nudge(const Tensor& tensor, const Shape& index, std::uint64_t ulps) {
  store_bits(tensor.address(index), tensor.element_bytes(),
             load_bits(tensor.address(index), tensor.element_bytes()) + ulps);
}

std::string text_of(const Verdict& verdict) {
  return to_text(Result{.subject = "call", .recorded = true, .verdict = verdict});
}

TEST(Judge, SaysWhenANanHasChangedItsBits) {
  Capture capture = right_capture(std::string(conv));
  const std::vector<double> used = capture.inputs.at("slot").values();
  Shape spare{1, 0, 0};
  while (std::ranges::count(used, spare[0]) > 0) ++spare[0];
  store_bits(capture.inputs.at("conv_state").address(spare), 2, 0x7FC0);
  store_bits(capture.outputs.at("conv_state").address(spare), 2, 0x7FC1);
  EXPECT_TRUE(mentions(text_of(judge(call_of(capture))), "where a NaN with other bits belongs"));
}

class EveryOp : public ::testing::TestWithParam<const Op*> {};

TEST_P(EveryOp, PassesItsOwnRoundedReferenceAndFailsZeros) {
  ASSERT_EQ(&find_op(GetParam()->name), GetParam());
  int conclusive = 0;
  for (Index index = 0; index < 6; ++index) {
    const std::string line = generate_case(*GetParam(), 1, index, {.budget = 1 << 14}).text();
    Capture capture = right_capture(line);
    const Verdict verdict = judge(call_of(capture));
    ASSERT_FALSE(verdict.is_wrong()) << line;
    if (verdict.status == Status::inconclusive) continue;
    ++conclusive;
    for (auto& [name, tensor] : capture.outputs)
      tensor = Tensor::from_values(tensor.format, tensor.shape, std::vector<double>(tensor.size()));
    ASSERT_EQ(judge(call_of(capture)).status, Status::fail) << line;
  }
  EXPECT_GE(conclusive, 5);
}

INSTANTIATE_TEST_SUITE_P(Catalogue, EveryOp, ::testing::ValuesIn(all_ops()),
                         [](const auto& test) { return test.param->name; });

TEST(Judge, SaysWhereOneElementIsOff) {
  const Capture capture = right_capture(conv);
  nudge(capture.outputs.at("out"), {10, 33}, 2);
  const Verdict verdict = judge(call_of(capture));
  ASSERT_EQ(verdict.findings.size(), 1);
  EXPECT_EQ(verdict.findings[0].count, 1);
  EXPECT_EQ(verdict.findings[0].worst->ulps, 2);
  for (const char* part :
       {"out:", "sequence 2, token 3 (row 10), channel 33", "accepted", "2 ULPs", "bad cells", "relative L2"}) {
    EXPECT_TRUE(mentions(text_of(verdict), part));
  }
}

TEST(Judge, HoldsPadRowsToTheirPolicy) {
  for (const std::string policy : {"free", "zero", "untouched"}) {
    for (const Index row : {5, 17}) {
      const Capture capture = right_capture(std::string(conv) + " pad_rows=" + policy);
      nudge(capture.outputs.at("out"), {row, 0}, 1);
      EXPECT_EQ(judge(call_of(capture)).status, policy == "free" ? Status::pass : Status::fail) << policy << row;
    }
  }
}

TEST(Judge, SaysWhenUntouchedRowsCannotBeChecked) {
  Capture capture = right_capture(std::string(conv) + " pad_rows=untouched");
  capture.inputs.erase("out");
  EXPECT_TRUE(mentions(text_of(judge(call_of(capture))), "unchecked"));
}

TEST(Judge, WatchesSlotsThatNoSequenceOwns) {
  Capture capture = right_capture(conv);
  capture.pool_rests["conv_state"] = {{0, 7, 8, 9}, "before", "after"};
  EXPECT_TRUE(mentions(text_of(judge(call_of(capture))), "checksum"));
  capture.pool_rests.clear();
  nudge(capture.outputs.at("conv_state"), {0, 1, 1}, 1);
  EXPECT_TRUE(mentions(text_of(judge(call_of(capture))), "slot 0 (the null slot), channel 1, column 1"));
}

// The products (1 + 2^-7)^2 and -(1 + 2^-6) sum to 2^-14, or to 0 if each is rounded to bf16.
Capture recipe_probe(double first, double second) {
  const auto bf16 = [](const Shape& shape, const std::vector<double>& values) {
    return Tensor::from_values(Format::bf16, shape, values);
  };
  const double a = 1 + 0x1p-7;
  const double b = -1 - 0x1p-6;
  return {.op = "causal_conv1d_update",
          .params = {{"activation", "none"}, {"null_slot", "-1"}},
          .inputs = {{"x", bf16({1, 2}, {1, 1})},
                     {"weight", bf16({2, 2}, {a, b, a, b})},
                     {"conv_state", bf16({1, 2, 1}, {a, a})},
                     {"slot", Tensor::from_values(Format::i32, {1}, std::vector<double>{0})}},
          .outputs = {{"out", bf16({1, 2}, {first, second})}, {"conv_state", bf16({1, 2, 1}, {1, 1})}}};
}

TEST(Judge, AcceptsEachRecipeButNoMixtureOfThem) {
  EXPECT_EQ(judge(call_of(recipe_probe(0x1p-14, 0x1p-14))).recipe, "plain");
  EXPECT_EQ(judge(call_of(recipe_probe(0, 0))).recipe, "round-products");
  EXPECT_FALSE(judge(call_of(recipe_probe(0, 0))).is_wrong());
  EXPECT_EQ(judge(call_of(recipe_probe(0, 0x1p-14))).status, Status::fail);
  EXPECT_TRUE(
      mentions(text_of(judge(call_of(recipe_probe(0, 0)), {.recipe = "plain"})), "fits the recipe round-products"));
}

TEST(Judge, DerivesBitExactnessFromExactInputs) {
  const Call call = call_of(right_capture("skinny_gemm m=3 n=5 k=32768 values=exact"));
  EXPECT_EQ(judge(call).basis, Basis::exact);
  EXPECT_EQ(judge(call, {.profile = "rdna3"}).basis, Basis::statistical);
}

TEST(Judge, CallsAnAllZeroResultInconclusive) {
  Capture capture = right_capture("l2norm rows=2 channels=4");
  capture.inputs["x"] = capture.outputs["out"] = Tensor::from_values(Format::bf16, {2, 4}, std::vector<double>(8));
  EXPECT_EQ(judge(call_of(capture)).status, Status::inconclusive);
}

TEST(Judge, WantsANanToGoThrough) {
  const Capture capture = right_capture("skinny_gemm m=2 n=1 k=8");
  capture.inputs.at("x").set({1, 3}, NAN);
  EXPECT_EQ(judge(call_of(capture)).status, Status::fail);
  capture.outputs.at("out").set({1, 0}, NAN);
  EXPECT_EQ(judge(call_of(capture)).status, Status::pass);
}

// A kernel multiplies the masked scores by later values too, so skipping those zeros would fail it.
TEST(Judge, LetsANanReachEarlierTokensOfItsChunk) {
  const Capture capture = right_capture("gdn_chunk_o key_size=16 value_size=16 lengths=64");
  capture.inputs.at("v").set({63, 0, 5}, NAN);
  for (Index token = 0; token < 64; ++token) capture.outputs.at("out").set({token, 0, 5}, NAN);
  const Verdict verdict = judge(call_of(capture));
  EXPECT_EQ(verdict.status, Status::pass);
  EXPECT_EQ(verdict.outputs.at(0).unbounded, 64);
}

TEST(Judge, AddsAPlainUlpLimitOnRequest) {
  const Capture capture = right_capture("l2norm rows=2 channels=128 dtype=f32");
  nudge(capture.outputs.at("out"), {1, 1}, 3);
  EXPECT_EQ(judge(call_of(capture), {.max_ulp = 3}).status, Status::pass);
  EXPECT_EQ(judge(call_of(capture), {.max_ulp = 2}).status, Status::fail);
}

// The sum is 1 + 2^-8 + 2^-23, just past a tie. Above one, a bf16's reach is twice what it is below.
TEST(Judge, KeepsItsMarginAtAPowerOfTwo) {
  Capture capture = right_capture("skinny_gemm m=1 n=1 k=3");
  capture.inputs["x"] = Tensor::from_values(Format::bf16, {1, 3}, std::vector{1.0, 0x1p-8, 0x1p-23});
  capture.inputs["weight"] = Tensor::from_values(Format::bf16, {1, 3}, std::vector{1.0, 1.0, 1.0});
  capture.outputs.at("out").set({0, 0}, 1);
  const Verdict verdict = judge(call_of(capture));
  EXPECT_EQ(verdict.status, Status::pass);
  EXPECT_GT(verdict.margin, 0.5);
}

TEST(Judge, NamesAWidenedOutput) {
  Capture capture = right_capture("l2norm rows=2 channels=64");
  capture.inputs.erase("out");
  const Tensor narrow = capture.outputs.at("out");
  capture.outputs["out"] = Tensor::from_values(Format::f32, narrow.shape, narrow.values());
  EXPECT_TRUE(mentions(text_of(judge(call_of(capture))), "every value is a bf16"));
}

TEST(Judge, CountsEveryElementInItsHistogram) {
  const Capture capture = right_capture("l2norm rows=3 channels=64");
  nudge(capture.outputs.at("out"), {2, 5}, 5);
  const OutputSummary output = judge(call_of(capture), {.detail = true}).outputs.at(0);
  EXPECT_EQ(output.ulp_histogram, (std::vector<Index>{191, 0, 0, 1}));
  EXPECT_EQ(output.heat.cells.at(2 * 64 + 5), 5);
}

TEST(Judge, FindsAGainBelowTheNoise) {
  Capture capture = right_capture("gdn_prefill key_size=64 value_size=32 key_heads=3 ratio=2 lengths=300 scale=1");
  capture.params["scale"] = "1.0005";
  EXPECT_EQ(judge(call_of(capture)).status, Status::pass);
  capture.params["scale"] = "1.003";
  EXPECT_TRUE(mentions(text_of(judge(call_of(capture))), "0.30% too small"));
}

TEST(Judge, FindsAFinalStateThatPassedThroughBf16) {
  Capture capture = right_capture("gdn_prefill key_size=64 value_size=32 lengths=70");
  const Tensor state = capture.outputs.at("final_state");
  const Tensor narrow = Tensor::from_values(Format::bf16, state.shape, state.values());
  capture.outputs["final_state"] = Tensor::from_values(Format::f32, state.shape, narrow.values());
  EXPECT_EQ(judge(call_of(capture)).status, Status::coarse);
  capture.inputs.erase("final_state");
  capture.outputs["final_state"] = narrow;
  EXPECT_EQ(judge(call_of(capture)).status, Status::pass);
}

TEST(Judge, DoesNotDependOnTheThreadCount) {
  for (const char* line : {"causal_conv1d_prefill channels=600 taps=4 lengths=300",
                           "gdn_prefill key_size=128 value_size=128 ratio=3 lengths=600"}) {
    const Capture capture = right_capture(line);
    const Tensor& out = capture.outputs.at("out");
    for (Index row = 0; row < 200; row += 7) out.set(out.rank() == 2 ? Shape{row, 1} : Shape{row, 1, 1}, 99);
    std::vector<std::string> reports;
    for (const int threads : {1, 2, 5}) {
      omp_set_num_threads(threads);
      reports.push_back(text_of(judge(call_of(capture))));
    }
    EXPECT_TRUE(mentions(reports[0], "FAIL"));
    EXPECT_EQ(reports[0], reports[1]);
    EXPECT_EQ(reports[0], reports[2]);
  }
}

TEST(Catalogue, PageIsCurrent) {
  EXPECT_EQ(test::radiance_diff({"ops", "--all"}).output, test::read_file(test::source_dir() / "docs/ops.md"))
      << "run: radiance-diff ops --all > docs/ops.md";
}

}  // namespace
}  // namespace radiance
