// Kernels whose threads and blocks work together, so that ordering, wave size and scratch memory can go wrong.
#pragma once

#include "radiance/selftest/subject.hpp"

namespace radiance::selftest {

enum class Slip : std::uint8_t {
  none,
  no_barrier_before_reading,
  no_barrier_before_reuse,
  barrier_under_a_branch,
  assumes_waves_of_32,
  assumes_waves_of_64,
  idle_waves_write_nothing,
  tests_the_length_last,
  last_block_reduces,
  empty_splits_write_nothing,
  adds_into_scratch,
  adds_atomically,  ///< Right, but not the same on every run.
  reduces_on_the_default_stream,
  reads_past_the_row,
  offsets_in_i32,
  loads_unaligned_vectors,
};

/// As compiled for one back end.
struct BlockKernels {
  /// l2norm: a block sums each row by shuffles, then across waves through shared memory.
  void (*norm)(const Launch& call, Slip slip);
  /// gdn_cumsum: a scan by shuffles, with a carry between waves.
  void (*scan)(const Launch& call, Slip slip);
  /// skinny_gemm: blocks leave partial sums in scratch memory, and a later launch adds them.
  void (*gemm)(const Launch& call, Slip slip);
};
inline constexpr int gemm_splits = 4;

/// The library holds the emulator's, and a module holds CUDA's.
extern "C" __attribute__((visibility("default"))) const BlockKernels* radiance_block_kernels();

void add_block_subjects(Subjects& subjects);

}  // namespace radiance::selftest
