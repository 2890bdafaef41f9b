// Paths of the matrix-unit kernels that generated cases are too small to reach.
#include "radiance/gtest.hpp"
#include "support.hpp"

namespace radiance::test {
namespace {

std::vector<std::string> run_of(const std::string& line) {
  return {"run", "--kernel", line.substr(0, line.find(' ')), "--case", line};
}

Outcome emulate(const std::string& line) {
  std::vector<std::string> arguments = run_of(line);
  arguments.insert(arguments.end(), {"--backend", "emulator"});
  return radiance_diff(arguments);
}

void expect_pass(const Outcome& outcome) {
  EXPECT_EQ(outcome.exit_code, 0) << outcome.text();
  EXPECT_TRUE(mentions(outcome.output, "1 passed, 0 failed"));
}

class MatrixPath : public ::testing::TestWithParam<const char*> {};

TEST_P(MatrixPath, Passes) { expect_pass(emulate(GetParam())); }

// Only a GPU runs clusters and copies in the background. Without --backend the program takes one if there is one.
TEST_P(MatrixPath, PassesOnAGpu) {
  if (mentions(radiance_diff({"kernels"}).output, "CPU emulator")) {
    ASSERT_FALSE(gtest::requires_gpu()) << "there is no GPU";
    GTEST_SKIP() << "there is no GPU";
  }
  expect_pass(radiance_diff(run_of(GetParam())));
}

INSTANTIATE_TEST_SUITE_P(TunedGemm, MatrixPath,
                         ::testing::Values("skinny_gemm m=6 n=48 k=5120 law=batch",
                                           "skinny_gemm m=16 n=96 k=5120 values=exact wave=64",
                                           "skinny_gemm m=17 n=256 k=2048 bias=yes dtype=f16",
                                           "skinny_gemm m=5 n=1280 k=5120 values=exact"));

INSTANTIATE_TEST_SUITE_P(OtherGemm, MatrixPath,
                         ::testing::Values("skinny_gemm m=17 n=1030 k=1096 bias=yes fence=end",
                                           "skinny_gemm m=50 n=2100 k=1024 bias=yes law=batch",
                                           "skinny_gemm m=3 n=1030 k=1032 x.layout=offset:1 law=layout",
                                           "skinny_gemm m=9 n=20 k=1100 weight.layout=transposed",
                                           "skinny_gemm m=200 n=24 k=72"));

// Clusters of 8, 4, 2 and 1, with narrow and wide tilings for each count of tokens. Where K is 1032, the last parts are
// empty. The last case has two waves.
INSTANTIATE_TEST_SUITE_P(StreamedGemm, MatrixPath,
                         ::testing::Values("skinny_gemm m=16 n=257 k=4104 bias=yes values=exact fence=end",
                                           "skinny_gemm m=32 n=960 k=1096 bias=yes law=batch dtype=f16",
                                           "skinny_gemm m=64 n=1440 k=1032 bias=yes law=batch",
                                           "skinny_gemm m=70 n=1441 k=776 law=batch out.layout=pad:1",
                                           "skinny_gemm m=20 n=2880 k=520 weight.layout=transposed law=layout",
                                           "skinny_gemm m=33 n=4097 k=264 bias=yes out.layout=step:2 law=layout",
                                           "skinny_gemm m=7 n=4100 k=259 bias=yes values=exact fence=end",
                                           "skinny_gemm m=2 n=12700 k=88 bias=yes values=exact"));

// With 264 blocks to a wave: one whole wave and pieces of 2 steps; pieces of 3, which start in mid-head; and no pieces.
// Then the same bits from the kernel for any layout.
INSTANTIATE_TEST_SUITE_P(
    SharedSteps, MatrixPath,
    ::testing::Values("gdn_chunk_o key_size=16 value_size=72 key_heads=80 ratio=3 lengths=3,0,66",
                      "gdn_chunk_o key_size=16 value_size=72 key_heads=64 ratio=3 lengths=65 fence=end",
                      "gdn_chunk_o key_size=16 value_size=72 key_heads=128 ratio=3 lengths=3,2",
                      "gdn_chunk_o key_size=128 value_size=128 ratio=3 lengths=70,9 v.layout=offset:1 law=layout"));

INSTANTIATE_TEST_SUITE_P(LargeHeads, MatrixPath,
                         ::testing::Values("gdn_kkt key_size=300 lengths=70",
                                           "gdn_wu key_size=264 value_size=300 lengths=70",
                                           "gdn_chunk_h key_size=256 value_size=24 lengths=130,0,3 initial_state=yes",
                                           "gdn_chunk_o key_size=300 value_size=200 lengths=70",
                                           "gdn_prefill key_size=256 value_size=40 lengths=70"));

// More value heads to a key head than a block has teams; more sequences than a team has lanes; and so many blocks that
// each takes several heads.
INSTANTIATE_TEST_SUITE_P(ManyHeads, MatrixPath,
                         ::testing::Values("gdn_prefill key_size=32 value_size=16 key_heads=2 ratio=6 lengths=70,9",
                                           "gdn_chunk_o key_size=16 value_size=72 key_heads=6 ratio=2 lengths="
                                           "1,2,3,0,65,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,2,66,4"));

TEST(MatrixLimits, AStateTooLargeForTheChipIsDeclined) {
  for (const std::string op : {"gdn_chunk_h", "gdn_prefill"}) {
    const Outcome outcome = emulate(op + " key_size=257 lengths=3");
    EXPECT_EQ(outcome.exit_code, 3) << outcome.text();
    EXPECT_TRUE(mentions(outcome.text(), "key_size is above 256"));
  }
}

}  // namespace
}  // namespace radiance::test
