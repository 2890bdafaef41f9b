// The judge on outputs of any format and rank, and what a reference may tell it.
#include <cmath>

#include "radiance/check/judge.hpp"
#include "radiance/core/op_builder.hpp"
#include "radiance/reference/frame.hpp"
#include "support.hpp"

namespace radiance {
namespace {

using test::mentions;
using Values = std::vector<double>;
constexpr Operand out{0};

// Judges a call of an op that has one output and no inputs.
Verdict judged(const Tensor& output, const std::function<void(Frame&)>& reference, bool saturates = false) {
  OpBuilder builder("probe", "", "");
  std::vector<Axis> axes;
  for (Index axis = 0; axis < output.rank(); ++axis)
    axes.push_back(builder.axis({.name = "axis" + std::to_string(axis), .item = "place", .min = 0}));
  builder[builder.output("out", "", axes, std::string(name(output.format)))].saturates = saturates;
  const Op op = builder.reference(reference);
  return judge(Call(op, {.op = op.name, .outputs = {{"out", output}}}), {.detail = true});
}

Balls ball(double mid, double radius, Index count = 1) {
  Balls balls = Balls::allocate(1, count);
  std::fill_n(balls.mid, count, mid);
  std::fill_n(balls.radius, count, radius);
  return balls;
}

// Whether a ball allows an output, as a scalar and in a vector.
bool allows(Format format, double mid, double radius, double value, bool saturates = false) {
  const auto scalar = [&](Frame& frame) { frame.expect(out(), ball(mid, radius)); };
  const auto vector = [&](Frame& frame) { frame.expect(out(all), ball(mid, radius, 19)); };
  const Verdict one = judged(Tensor::from_values(format, {}, Values{value}), scalar, saturates);
  const Verdict many = judged(Tensor::from_values(format, {19}, Values(19, value)), vector, saturates);
  EXPECT_EQ(one.status, many.status);
  for (const Finding& finding : many.findings) EXPECT_EQ(finding.count, 19);
  return !one.is_wrong();
}

TEST(AnyFormat, IntegersAreRoundedAndClamped) {
  for (const Format format : {Format::i8, Format::u8, Format::i32, Format::i64}) {
    EXPECT_TRUE(allows(format, 6.4, 0.2, 6) && allows(format, 6.4, 0.2, 7));
    EXPECT_FALSE(allows(format, 6.4, 0.05, 7) || allows(format, 6.4, 0.2, 5));
  }
  EXPECT_TRUE(allows(Format::i8, 300, 1, 127) && allows(Format::i8, -300, 1, -128) && allows(Format::u8, -3, 1, 0));
  EXPECT_FALSE(allows(Format::i8, 300, 1, 44) || allows(Format::i8, -300, 1, -127));
  EXPECT_FALSE(allows(Format::i64, 0x1p40, 0, 0x1p40 + 1));
  EXPECT_TRUE(allows(Format::boolean, 1, 0, 1) && allows(Format::boolean, 0.5, 0.5, 0));
  EXPECT_FALSE(allows(Format::boolean, 1, 0, 0));
}

TEST(AnyFormat, AnOverflowSaturatesIfTheOperandDoes) {
  EXPECT_TRUE(allows(Format::e4m3fn, 1000, 1, 448, true) && allows(Format::f16, -1e6, 1, -65504, true));
  EXPECT_FALSE(allows(Format::e4m3fn, 1000, 1, NAN, true) || allows(Format::e5m2, 1e6, 1, HUGE_VAL, true));
  EXPECT_TRUE(allows(Format::e5m2, 1e6, 1, HUGE_VAL));
  EXPECT_FALSE(allows(Format::e5m2, 1e6, 1, 57344));
}

TEST(AnyFormat, AnOverflowWithNoInfinityIsNanOrTheLargestValue) {
  EXPECT_TRUE(allows(Format::e4m3fn, 1000, 1, 448) && allows(Format::e4m3fn, -1000, 1, NAN));
  EXPECT_TRUE(allows(Format::e4m3fnuz, 1000, 1, 240) && allows(Format::e4m3fnuz, 1000, 1, NAN));
  EXPECT_FALSE(allows(Format::e4m3fn, 1000, 1, 416) || allows(Format::e4m3fn, 1000, 1, -448));
  EXPECT_FALSE(allows(Format::e4m3fn, 460, 1, NAN));
  EXPECT_TRUE(allows(Format::e4m3fn, -1e-9, 0, 0.0) && allows(Format::e4m3fn, 1e-9, 0, -0.0));
}

TEST(AnyFormat, DoublesAreNotRounded) {
  EXPECT_TRUE(allows(Format::f64, 0.1, 0, 0.1) && allows(Format::f64, 1, 1e-7, 1 + 0.9e-7));
  EXPECT_FALSE(allows(Format::f64, 0.1, 0, std::nextafter(0.1, 1)));
}

TEST(AnyFormat, AnExactInfinityIsDemanded) {
  EXPECT_TRUE(allows(Format::bf16, -HUGE_VAL, 0, -HUGE_VAL) && allows(Format::bf16, -HUGE_VAL, HUGE_VAL, 3));
  EXPECT_FALSE(allows(Format::bf16, -HUGE_VAL, 0, -3e38) || allows(Format::bf16, -HUGE_VAL, 0, NAN));
}

TEST(AnyFormat, NarrowingKeepsWhatMayOverflow) {
  EXPECT_EQ(narrow(ball(1000, 1), {.format = Format::e4m3fn, .saturates = true}).mid[0], 448);
  EXPECT_EQ(narrow(ball(1000, 1), {Format::e4m3fn}).radius[0], HUGE_VAL);
  EXPECT_EQ(narrow(ball(2.4, 0.2), {Format::i8}).radius[0], 0.5);
  const Balls rest = given_rounding(ball(200, 100), ball(127, 0), {Format::i8});
  EXPECT_NEAR(rest.mid[0] - rest.radius[0], 126.5, 1e-9);
  EXPECT_NEAR(rest.mid[0] + rest.radius[0], 300, 1e-9);
}

TEST(AnyRank, AnOutputWithNoElementsShowsNothing) {
  for (const Shape& shape : {Shape{0}, Shape{3, 0}, Shape{0, 3}})
    EXPECT_EQ(judged(Tensor::allocate(Format::f32, shape), [](Frame&) {}).status, Status::inconclusive);
}

TEST(Coverage, ATileGivenTwiceHidesNoneThatIsMissing) {
  const Tensor ones = Tensor::from_values(Format::f32, {2, 4}, Values(8, 1));
  const auto rows = [](Index second) {
    return [=](Frame& frame) {
      frame.expect(out(0, all), ball(1, 0, 4));
      frame.expect(out(second, Span{2, 2}), ball(1, 0, 2));
      frame.expect(out(1, Span{0, 2}), ball(1, 0, 2));
    };
  };
  EXPECT_EQ(judged(ones, rows(1)).status, Status::pass);
  EXPECT_THROW(judged(ones, rows(0)), std::logic_error);
}

TEST(Reference, MayReportAFindingOfItsOwn) {
  const Verdict verdict = judged(Tensor::from_values(Format::f32, {1}, Values{1}), [](Frame& frame) {
    frame.parallel(1, [](Frame& task, Index) {
      task.expect(out(all), ball(1, 0));
      task.report(out, "gain", "too large");
    });
  });
  ASSERT_EQ(verdict.status, Status::fail);
  EXPECT_EQ(verdict.basis, Basis::statistical);
  EXPECT_EQ(verdict.findings.at(0).summary, "too large");
}

}  // namespace
}  // namespace radiance
