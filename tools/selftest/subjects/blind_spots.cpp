// Faults that a default run is known to miss. They count against the score.
#include "table.hpp"

namespace radiance::selftest {
namespace {

// The gate and up projection of a 27B model on one rank, which only `--model` can afford.
void lose_a_column_of_one_weight(Launch& launch) {
  if (launch["weight"].shape != Shape{34816, 5120}) return;
  --launch.operands["x"].shape[1];
  --launch.operands["weight"].shape[1];
}

}  // namespace

void add_blind_spots(Subjects& subjects) {
  // It is smaller than the noise of a right 16-bit pipeline.
  Table(subjects, "gdn_prefill")
      .fault(Kind::precision, "mixing-through-16-bits", narrowing_pipeline({.mixing = to_dtype}))
      .is_blind_spot = true;
  Table(subjects, "skinny_gemm")
      .fault(Kind::dispatch, "one-large-shape-of-a-table", {.launcher = lose_a_column_of_one_weight})
      .is_blind_spot = true;
}

}  // namespace radiance::selftest
