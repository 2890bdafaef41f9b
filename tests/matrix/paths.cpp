// Paths of the matrix-unit kernels that generated cases are too small to reach.
#include "support.hpp"

namespace radiance::test {
namespace {

Outcome run_case(const std::string& line) {
  const std::string kernel = line.substr(0, line.find(' '));
  return radiance_diff({"run", "--backend", "emulator", "--kernel", kernel, "--case", line});
}

class MatrixPath : public ::testing::TestWithParam<const char*> {};

TEST_P(MatrixPath, Passes) {
  const Outcome outcome = run_case(GetParam());
  EXPECT_EQ(outcome.exit_code, 0) << outcome.text();
  EXPECT_TRUE(mentions(outcome.output, "1 passed, 0 failed"));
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
    const Outcome outcome = run_case(op + " key_size=257 lengths=3");
    EXPECT_EQ(outcome.exit_code, 3) << outcome.text();
    EXPECT_TRUE(mentions(outcome.text(), "key_size is above 256"));
  }
}

}  // namespace
}  // namespace radiance::test
