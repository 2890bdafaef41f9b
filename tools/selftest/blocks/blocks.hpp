// Kernels whose threads and blocks work together, so that ordering, wave size and scratch memory can go wrong.
#pragma once

#include "radiance/selftest/subject.hpp"

namespace radiance::selftest {

enum class Slip : std::uint8_t {
  none,
  no_barrier_before_reading,
  no_barrier_before_reuse,
  assumes_waves_of_32,
  assumes_waves_of_64,
  idle_waves_write_nothing,
  last_block_reduces,
  empty_splits_write_nothing,
  adds_into_scratch,
  reduces_on_the_default_stream,
  reads_past_the_row,
  offsets_in_i32,
};

/// l2norm: a block sums each row by shuffles, then across waves through shared memory.
Kernel block_norm(const char* name, Slip slip);
/// gdn_cumsum: a scan by shuffles, with a carry between waves.
Kernel block_scan(const char* name, Slip slip);
/// skinny_gemm: blocks leave partial sums in scratch memory, and a second launch adds them.
Kernel split_gemm(const char* name, Slip slip);

void add_block_subjects(Subjects& subjects);

}  // namespace radiance::selftest
