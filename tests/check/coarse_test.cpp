// Coarse results, their causes, and --accept.
#include <cmath>

#include "calls.hpp"
#include "kernels.hpp"
#include "radiance/check/json.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/generate.hpp"

namespace radiance {
namespace {

using test::call_of;
using test::mentions;
using test::right_capture;

double bf16(double value) { return decode(Format::bf16, encode(Format::bf16, value)); }
double cut(double value) { return decode(Format::bf16, encode(Format::bf16, value, Rounding::toward_zero)); }
double exact(double value) { return value; }

std::string notes_of(const Verdict& verdict) { return join(verdict.notes, "\n"); }

// An l2norm that passes each step through `step`, and whose sum leaves out the terms `lost`.
Capture l2norm(double (*step)(double), Index channels, Span lost = {0, 0}) {
  Capture capture = right_capture("l2norm rows=48 channels=" + std::to_string(channels));
  const Tensor& x = capture.inputs.at("x");
  for (Index row = 0; row < x.shape[0]; ++row) {
    double sum = 0;
    for (Index i = 0; i < channels; ++i)
      sum += i < lost.begin || i >= lost.end() ? step(x.value({row, i}) * x.value({row, i})) : 0;
    const double factor = step(1 / std::sqrt(step(step(sum) + 1e-6)));
    for (Index i = 0; i < channels; ++i) capture.outputs.at("out").set({row, i}, step(x.value({row, i}) * factor));
  }
  return capture;
}

// A GEMM in eight splits that pass through `partial`. In the first `features`, it leaves out the terms `lost`.
Capture gemm(double (*partial)(double), Span lost = {0, 0}, Index features = 96) {
  Capture capture = right_capture("skinny_gemm m=8 n=96 k=4096");
  const std::vector<double> x = capture.inputs.at("x").values();
  const std::vector<double> weight = capture.inputs.at("weight").values();
  for (Index cell = 0; cell < Index{8} * 96; ++cell) {
    std::array<double, 8> sums{};
    for (Index k = 0; k < 4096; ++k) {
      if (cell % 96 >= features || k < lost.begin || k >= lost.end())
        sums[k / 512] += x[cell / 96 * 4096 + k] * weight[cell % 96 * 4096 + k];
    }
    double total = 0;
    for (const double sum : sums) total += partial(sum);
    capture.outputs.at("out").set({cell / 96, cell % 96}, total);
  }
  return capture;
}

TEST(Coarse, IsTheRightFormulaWithStepsRoundedOrTruncated) {
  for (const Capture& capture : {l2norm(bf16, 128), l2norm(cut, 128), l2norm(cut, 2048), gemm(bf16), gemm(cut)}) {
    const Verdict verdict = judge(call_of(capture));
    ASSERT_EQ(verdict.status, Status::coarse) << capture.op << notes_of(verdict);
    EXPECT_EQ(judge(call_of(capture), {.explain = false}).status, Status::coarse);
    for (const std::string& entry : {verdict.accept, std::string("coarse")})
      EXPECT_EQ(judge(call_of(capture), {.accept = {entry}}).status, Status::pass) << entry;
    EXPECT_EQ(judge(call_of(capture), {.accept = {"gdn_decode:coarse", "narrow-beta"}}).status, Status::coarse);
  }
}

TEST(Coarse, IsNeverALostTerm) {
  const std::vector<Capture> captures{
      l2norm(exact, 128, {127, 1}),  l2norm(exact, 1000, {992, 8}),  l2norm(exact, 1000, {500, 1}),
      l2norm(exact, 2048, {777, 1}), l2norm(exact, 5120, {1024, 8}), gemm(exact, {4095, 1}),
      gemm(exact, {2048, 1}),        gemm(exact, {512, 32}, 1),      gemm(bf16, {4080, 16})};
  for (std::size_t i = 0; i < captures.size(); ++i)
    EXPECT_EQ(judge(call_of(captures[i]), {.accept = {"coarse"}}).status, Status::fail) << i;
  EXPECT_TRUE(mentions(notes_of(judge(call_of(l2norm(exact, 1000, {999, 1})))), "leaves out its last term"));
  EXPECT_TRUE(mentions(notes_of(judge(call_of(l2norm(exact, 4096, {64, 4})))), "columns 64 to 67"));
}

TEST(Coarse, IsNeverAWrongIndexBesideRounding) {
  const Capture capture = l2norm(bf16, 128);
  const Tensor& out = capture.outputs.at("out");
  out.set({40, 127}, out.value({40, 126}));
  EXPECT_EQ(judge(call_of(capture), {.accept = {"coarse"}}).status, Status::fail);
}

TEST(Coarse, IsNeverTheGateOfAnotherHead) {
  Capture capture = right_capture("gdn_decode key_size=128 value_size=128 key_heads=4 ratio=2 lengths=1,1,1 seed=5");
  const Tensor& b = capture.inputs.at("b");
  for (Index token = 0; token < 3; ++token) b.set({token, 7}, b.value({token, 7}) + 0.0625);
  const Verdict verdict = judge(call_of(capture), {.accept = {"coarse"}});
  EXPECT_EQ(verdict.status, Status::fail);
  EXPECT_TRUE(contains(verdict.marks, mark::fits_coarse_bounds));
}

TEST(Coarse, IsNeverTheSecondBestChoiceOfEveryRow) {
  const Capture capture = right_capture("argmax tokens=32 vocabulary=100");
  const Tensor& logits = capture.inputs.at("logits");
  for (Index row = 0; row < 32; ++row) {
    for (Index token = 0; token < 100; ++token) logits.set({row, token}, token == row ? 8.0625 : 8);
    capture.outputs.at("index").set({row}, static_cast<double>(row + 1));
  }
  EXPECT_EQ(judge(call_of(capture), {.accept = {"coarse"}}).status, Status::fail);
}

TEST(Cause, IsAnotherValueOfAParameter) {
  for (const std::string line :
       {"gdn_decode key_size=8 value_size=8 lengths=1,1,1,1,1,1,1,1 eps=1e-5", "l2norm rows=64 channels=2 eps=1e-5"}) {
    Capture capture = right_capture(line + " dtype=f32");
    capture.params.erase("eps");
    const Verdict verdict = judge(call_of(capture), {.accept = {"coarse"}});
    EXPECT_EQ(verdict.status, Status::fail) << line;
    EXPECT_TRUE(mentions(notes_of(verdict), "passes with eps=1e-5"));
  }
  Capture capture = right_capture("causal_conv1d_prefill channels=600 taps=4 lengths=300 activation=none");
  capture.params.erase("activation");
  EXPECT_TRUE(mentions(notes_of(judge(call_of(capture))), "passes with activation=none"));
}

TEST(Cause, IsAConstantGain) {
  for (const char* line : {"gdn_decode key_size=32 value_size=32 lengths=1,1,1,1,1,1,1,1",
                           "gdn_prefill key_size=32 value_size=32 lengths=200",
                           "paged_attention head_size=32 lengths=40 cache_dtype=e4m3fn"}) {
    Capture capture = right_capture(std::string(line) + " scale=1");
    if (const auto scale = capture.inputs.find("v_scale"); scale != capture.inputs.end()) {
      scale->second.set(Shape(scale->second.rank()), scale->second.values().front() / 1.2);
    } else {
      capture.params["scale"] = "0.8333333";
    }
    capture.inputs.erase("out");
    const Verdict verdict = judge(call_of(capture), {.accept = {"coarse"}});
    EXPECT_EQ(verdict.status, Status::fail) << line;
    EXPECT_TRUE(mentions(notes_of(verdict), "constant gain of 1.2") ||
                mentions(notes_of(verdict), "passes with scale=1"))
        << line << notes_of(verdict);
  }
}

TEST(Cause, IsFoundInAFewTokensOfALargeGemm) {
  Capture capture = right_capture("scaled_gemm m=130 n=1030 k=256 bias=no alpha=1");
  capture.params["alpha"] = "0.8";
  EXPECT_TRUE(mentions(notes_of(judge(call_of(capture))), "passes with alpha=1"));
  capture.params["alpha"] = "1";
  const Tensor& out = capture.outputs.at("out");
  out.set({129, 1029}, 2 * out.value({129, 1029}) + 1);
  const Verdict verdict = judge(call_of(capture));
  EXPECT_EQ(verdict.status, Status::fail);
  EXPECT_EQ(verdict.findings.at(0).worst.value().index, (Shape{129, 1029}));
}

TEST(Accept, RefusesWhatMeansNothing) {
  for (const char* entry : {"corse", "l2norm:round-products", "l2norm:", ""})
    EXPECT_THROW(check_accepted({entry}), InputError) << entry;
  EXPECT_EQ(check_accepted({"coarse", "truncate", "l2norm:truncate", "mine:tf32"}), std::vector<std::string>{"mine"});
  EXPECT_EQ(test::radiance_diff({"run", "--op", "l2norm", "--accept", "l2nrom:coarse"}).exit_code, 2);
}

TEST(Reports, KeepCoarseApartAndNameTheWrongCallFirst) {
  test::Shelf shelf;
  shelf.add("early", l2norm(bf16, 128)).meta = {{"step", "0"}};
  const Report alone = check_captures(shelf.files, shelf.recordings());
  EXPECT_EQ(alone.exit_code(), 1);
  for (const std::string& form : {to_text(alone), to_junit(alone), to_html(alone)}) {
    EXPECT_TRUE(mentions(form, "--accept l2norm:coarse"));
    EXPECT_TRUE(mentions(form, "1 coarse result, with a relative L2 error of 0.00"));
    EXPECT_FALSE(mentions(form, "broke it"));
  }
  EXPECT_TRUE(mentions(coloured(to_text(alone)), "\x1b[35mCOARSE"));
  EXPECT_EQ(report_from_json(to_json(alone)).to_accept(), std::vector<std::string>{"l2norm:coarse"});

  test::spoil(shelf.add("late", test::conv_call(5, 0)));
  const Report both = check_captures(shelf.files, shelf.recordings());
  EXPECT_EQ(first_bad_call(both)->subject, "late");
  EXPECT_TRUE(mentions(to_text(both), "0 passed, 1 failed, 1 coarse"));
}

TEST(Reports, SayWhatWasUncheckedInEveryForm) {
  test::Shelf shelf;
  for (Index i = 0; i < 70; ++i)
    shelf.add(std::to_string(i), test::conv_call(i, 0, "pad_rows=untouched")).inputs.erase("out");
  for (const bool lists_passes : {false, true}) {
    const Report report = check_captures(shelf.files, shelf.recordings(lists_passes));
    EXPECT_TRUE(report.ok());
    EXPECT_TRUE(mentions(to_text(report), "UNCHECKED in 70 passes: pad_rows=untouched"));
    EXPECT_TRUE(mentions(to_html(report), "<dt>unchecked</dt>"));
    EXPECT_TRUE(mentions(to_junit(report), "<skipped message=\"in 70 passes"));
    EXPECT_TRUE(mentions(to_json(report), "inputs/out\":70"));
  }
}

TEST(OptIn, IsDrawnOnlyForAKernelThatDeclaresIt) {
  const Op& op = find_op("gdn_decode");
  for (Index index = 0; index < 20; ++index) EXPECT_EQ(generate_case(op, 0, index).settings.at("eps"), "1e-06");
  EXPECT_EQ(generate_case(op, 0, 0, {.narrowing = {{"eps", {"1e-5"}}}}).settings.at("eps"), "1e-05");
  Kernel kernel = test::built_in("gdn_decode");
  kernel.serves.erase("eps");
  EXPECT_EQ(test::verdict_on("gdn_decode eps=1e-5", kernel).status, Status::declined);
}

}  // namespace
}  // namespace radiance
