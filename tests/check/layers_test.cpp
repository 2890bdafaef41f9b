// The small ops of a forward pass: what they refuse as input, and how packed codes are judged.
#include "radiance/check/judge.hpp"
#include "radiance/core/error.hpp"
#include "support.hpp"

namespace radiance {
namespace {

using test::call_of;
using test::mentions;
using test::right_capture;

constexpr std::string_view mxfp4 =
    "quantize tokens=3 channels=64 codes_dtype=e2m1x2 scale_dtype=e8m0 group=32 scale_rule=floor";

std::string refusal(std::string_view line, const std::function<void(Capture&)>& change) {
  Capture capture = right_capture(line);
  std::erase_if(capture.inputs, [&](const auto& input) { return input.first == "codes" || input.first == "scale"; });
  change(capture);
  try {
    judge(call_of(capture));
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

TEST(Layers, BadInputIsRefusedWithItsCause) {
  const auto set = [](const char* name, const char* value) {
    return [=](Capture& call) { call.params[name] = value; };
  };
  EXPECT_EQ(refusal(mxfp4, set("scale_rule", "floor")), "");
  EXPECT_TRUE(mentions(refusal(mxfp4, set("scale_rule", "amax")), "an e8m0 scale is a power of two"));
  EXPECT_TRUE(mentions(refusal(mxfp4, set("group", "16")), "groups is 2"));
  EXPECT_TRUE(mentions(refusal(mxfp4, set("qmax", "7")), "from 1 to 6"));
  EXPECT_TRUE(mentions(refusal(mxfp4, set("scale_layout", "blocked")), "needs [128, 4]"));
  EXPECT_TRUE(
      mentions(refusal(mxfp4, [](Capture& call) { call.outputs.at("codes").format = Format::i8; }), "64 columns"));

  const std::string rope = "rope tokens=2 head_size=8 rotary=8 table_rows=5";
  EXPECT_TRUE(mentions(refusal(rope, set("sections", "1,1,1")), "twice the sum of sections"));
  EXPECT_TRUE(mentions(refusal(rope, [](Capture& call) { call.inputs.at("positions").set({1}, 5); }), "out of range"));
  EXPECT_TRUE(mentions(refusal("top_k_top_p vocabulary=9", [](Capture& call) { call.inputs.at("k").set({0}, 0); }),
                       "at least 1"));
  const auto cut_gate = [](Capture& call) { call.inputs["gate"] = call.inputs.at("gate").slice(1, 0, 3); };
  EXPECT_TRUE(mentions(refusal("act_and_mul channels=8", cut_gate), "one column"));
}

TEST(Layers, EachNibbleOfAPackedOutputIsJudged) {
  for (const std::byte bit : {std::byte{0x04}, std::byte{0x40}}) {
    const Capture capture = right_capture(mxfp4);
    ASSERT_EQ(judge(call_of(capture)).status, Status::pass);
    *capture.outputs.at("codes").address(Position{2, 17}) ^= bit;
    const Verdict verdict = judge(call_of(capture));
    ASSERT_EQ(verdict.status, Status::fail);
    EXPECT_EQ(verdict.findings.at(0).worst.value().index, (Shape{2, 17}));
  }
}

TEST(Layers, ThePaddingOfTiledScalesIsFreeAndTheRestIsNot) {
  // The scale of token 2, group 1, and a place that only padding has.
  for (const auto& [layout, live] : {std::pair{"blocked", 33}, {"aiter", 72}}) {
    const Capture capture = right_capture(std::string(mxfp4) + " scale_layout=" + layout);
    std::byte* const scales = capture.outputs.at("scale").data;
    scales[500] = std::byte{3};
    EXPECT_EQ(judge(call_of(capture)).status, Status::pass) << layout;
    scales[live] ^= std::byte{1};
    EXPECT_EQ(judge(call_of(capture)).status, Status::fail) << layout;
  }
}

}  // namespace
}  // namespace radiance
