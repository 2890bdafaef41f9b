// The quantised GEMMs, the paged cache and the experts: what they refuse, and what their cases show.
#include "calls.hpp"
#include "kernels.hpp"
#include "radiance/core/error.hpp"
#include "support.hpp"

namespace radiance {
namespace {

using test::call_of;
using test::right_capture;

void expect_refused(const Capture& capture, const std::string& cause) {
  try {
    call_of(capture);
    ADD_FAILURE() << "accepted, in spite of: " << cause;
  } catch (const InputError& error) {
    EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
  }
}

TEST(ModelOps, RefuseIndicesOutsideTheirPool) {
  const Capture attention = right_capture("paged_attention page_size=16 lengths=1c20");
  attention.inputs.at("block_table").set({0, 1}, 99);
  expect_refused(attention, "is 99 at page 1, outside the pool");

  const Capture write = right_capture("kv_cache_write tokens=3 page_size=4");
  write.inputs.at("slot").set({2}, 99);
  expect_refused(write, "slot of token 2 is 99, outside the pool");
  write.inputs.at("slot").set({2}, write.inputs.at("slot").value({0}));
  expect_refused(write, "written twice, by the tokens 0 and 2");

  const Capture experts = right_capture("moe_experts experts=4");
  experts.inputs.at("ids").set({0, 0}, 4);
  expect_refused(experts, "holds 4, out of range");
}

TEST(ModelOps, RefuseScalesThatFitNoBlocking) {
  Capture capture = right_capture("scaled_gemm m=7 n=4 k=384");
  for (const Shape& shape : {Shape{7, 2}, Shape{7, 5}, Shape{3, 3}, Shape{0, 1}}) {
    capture.inputs["a_scale"] = Tensor::allocate(Format::f32, shape);
    expect_refused(capture, "fits no blocking of the 7 x 384 values of a");
  }
  capture = right_capture("int4_gemm k=64");
  capture.inputs["x"] = capture.inputs["x"].slice(1, 0, 63);
  expect_refused(capture, "holds 64 values");
}

// An output is 1 or 2 over the length, and a key moves it by 2 or more. So where zeros would fail, a lost key does.
TEST(ModelOps, FlatScoresShowOneKeyAmong131072) {
  const std::string flat = "paged_attention page_size=16 head_size=64 scores=flat lengths=";
  EXPECT_EQ(judge(call_of(right_capture(flat + "1c131071"))).status, Status::pass);

  const Capture capture = right_capture(flat + "1c511");
  const auto block = static_cast<Index>(capture.inputs.at("block_table").value({0, 20}));
  const Tensor& out = capture.outputs.at("out");
  out.set({0, 0, 0}, out.value({0, 0, 0}) - capture.inputs.at("v_cache").value({block, 0, 0, 0}) / 512);
  EXPECT_EQ(judge(call_of(capture)).status, Status::fail);
}

TEST(ModelOps, AStateMayStallWhereItsSnapshotUnderflows) {
  const std::string line =
      "gdn_chunk_scan ratio=7 lengths=256 dtype=f16 decay=none keys=repeated initial_state=yes values=hostile "
      "seed=553086";
  EXPECT_EQ(test::verdict_on(line, test::built_in("gdn_chunk_scan")).status, Status::pass);
}

TEST(ModelOps, TheLseOfLargeScoresHasABound) {
  const Capture capture = right_capture("paged_attention page_size=16 head_size=128 lengths=200 scores=low lse=yes");
  EXPECT_EQ(judge(call_of(capture)).status, Status::pass);
  const Tensor& lse = capture.outputs.at("lse");
  lse.set({0, 9}, -88);
  EXPECT_EQ(judge(call_of(capture)).status, Status::fail);
}

}  // namespace
}  // namespace radiance
