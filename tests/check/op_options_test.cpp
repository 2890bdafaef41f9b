// Operands and options that only some kernels have: what is refused, and what may be left out.
#include <cmath>

#include "calls.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/evaluate.hpp"

namespace radiance {
namespace {

using test::call_of;
using test::mentions;
using test::right_capture;

std::string refusal_of(const Capture& capture) {
  try {
    call_of(capture);
    return "accepted";
  } catch (const InputError& error) {
    return error.what();
  }
}

Capture without(Capture capture, std::initializer_list<const char*> inputs) {
  for (const char* name : inputs) capture.inputs.erase(name);
  return capture;
}

Status status_of(const Capture& capture) { return judge(call_of(capture)).status; }

TEST(OpOptions, AnExpertStageNeedsOnlyItsOwnOperands) {
  const std::string line = "moe_experts tokens=3 experts=2 k=2 hidden=16 expert_width=8 stage=";
  const Capture up = right_capture(line + "up");
  const Capture down = right_capture(line + "down");
  EXPECT_EQ(status_of(without(up, {"w2", "weights"})), Status::pass);
  EXPECT_EQ(status_of(without(down, {"w13"})), Status::pass);
  EXPECT_TRUE(mentions(refusal_of(without(up, {"w13"})), "inputs/w13 is missing"));
  EXPECT_TRUE(mentions(refusal_of(without(down, {"weights"})), "inputs/weights is missing"));
  EXPECT_TRUE(mentions(refusal_of(without(right_capture(line + "all"), {"w2"})), "inputs/w2 is missing"));
}

TEST(OpOptions, AnExpertMapSetsTheRangeOfTheIds) {
  const Capture capture = right_capture("moe_experts experts=3 hidden=16 expert_map=yes");
  capture.inputs.at("ids").set({0, 0}, 5);
  EXPECT_EQ(refusal_of(capture), "accepted");
  capture.inputs.at("ids").set({0, 0}, 6);
  EXPECT_TRUE(mentions(refusal_of(capture), "inputs/ids holds 6, out of range"));
  capture.inputs.at("expert_map").set({1}, 3);
  EXPECT_TRUE(mentions(refusal_of(capture), "inputs/expert_map holds 3, out of range"));
}

TEST(OpOptions, RefuseOperandsThatDoNotGoTogether) {
  EXPECT_TRUE(mentions(refusal_of(without(right_capture("gdn_decode z=yes"), {"norm_weight"})), "come together"));

  Capture rope = right_capture("rope");
  EXPECT_TRUE(mentions(refusal_of(without(rope, {"cos_sin"})), "inputs/cos_sin is missing"));
  rope.inputs["frequencies"] = right_capture("rope frequencies=yes").inputs.at("frequencies");
  EXPECT_TRUE(mentions(refusal_of(rope), "has both"));

  Capture norm = right_capture("rmsnorm tokens=2 heads=3 channels=8");
  norm.inputs["x"] = norm.inputs["x"].select(1, 0);
  EXPECT_TRUE(mentions(refusal_of(norm), "inconsistent shapes"));

  Capture gemm = right_capture("scaled_gemm m=3 k=64 a_block=1x32 a_scale_dtype=e8m0");
  gemm.params["scale_layout"] = "blocked";
  EXPECT_TRUE(mentions(refusal_of(gemm), "but must be 128"));
}

TEST(OpOptions, TheDrawnInverseIsThatOfTheDrawnKeys) {
  Capture scan = right_capture("gdn_chunk_scan key_size=16 ratio=2 lengths=70,5 keys=correlated decay=none");
  Capture solve = without(scan, {"q", "v", "A", "out", "final_state"});
  solve.op = "gdn_kkt_solve";
  solve.params.clear();
  solve.outputs = {{"out", scan.inputs.at("A")}};
  const std::vector<double> exact = evaluate(call_of(solve)).mid.at("out").values();
  const std::vector<double> drawn = scan.inputs.at("A").values();
  // It was solved before the keys were rounded to bf16.
  for (std::size_t i = 0; i < drawn.size(); ++i) ASSERT_NEAR(drawn[i], exact[i], 0.03) << i;
}

TEST(OpOptions, TheFirstPassOfAChoiceAcceptsOnlyTheLargest) {
  for (const std::string dtype : {"bf16", "f16", "f32"}) {
    Capture capture = right_capture("argmax vocabulary=4 nan=wins dtype=" + dtype);
    const auto status_at = [&](const std::vector<double>& row, double index) {
      capture.inputs["logits"] = Tensor::from_values(*parse_format(dtype), {1, 4}, row);
      capture.outputs.at("index").set({0}, index);
      return status_of(capture);
    };
    EXPECT_EQ(status_at({-3, -1, -2, -1}, 3), Status::pass);
    EXPECT_EQ(status_at({-3, -1, -2, -1}, 0), Status::fail);
    EXPECT_EQ(status_at({1, 2, -NAN, 0}, 1), Status::fail);
    EXPECT_EQ(status_at({1, 2, 3, 4}, 4), Status::fail);
  }
}

}  // namespace
}  // namespace radiance
