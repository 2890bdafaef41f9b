#include "blocks.hpp"

namespace radiance::selftest {

void add_block_subjects(Subjects& subjects) {
  using enum Kind;
  using enum Slip;
  subjects.insert(
      subjects.end(),
      {{block_norm("block-reduction", none)},
       {block_norm("no-barrier-before-reading", no_barrier_before_reading), race},
       {block_norm("no-barrier-before-reuse", no_barrier_before_reuse), race},
       {block_norm("assumes-waves-of-32", assumes_waves_of_32), wave},
       {block_norm("assumes-waves-of-64", assumes_waves_of_64), wave},
       {block_norm("idle-waves-leave-shared-memory-dirty", idle_waves_write_nothing), uninit},
       {block_norm("reads-past-the-row", reads_past_the_row), tail},
       {block_scan("shuffle-scan", none)},
       {block_scan("no-barrier-before-reading", no_barrier_before_reading), race},
       {block_scan("no-barrier-before-reuse", no_barrier_before_reuse), race},
       {block_scan("assumes-waves-of-64", assumes_waves_of_64), wave},
       {split_gemm("split-k-through-scratch", none)},
       {split_gemm("last-block-reduces-without-waiting", last_block_reduces), race, Incident::stale_partial_sums},
       {split_gemm("empty-splits-leave-stale-partials", empty_splits_write_nothing), uninit,
        Incident::stale_partial_sums},
       {split_gemm("scratch-assumed-zero", adds_into_scratch), uninit},
       {split_gemm("reduction-on-the-default-stream", reduces_on_the_default_stream), stream}});
}

}  // namespace radiance::selftest
