#include <dlfcn.h>

#include <algorithm>

#include "blocks.hpp"
#include "radiance/core/error.hpp"

namespace radiance::selftest {
namespace {

using enum Kind;
using enum Slip;

const BlockKernels* cuda_kernels() {
  static void* const module = dlopen("libradiance_selftest_cuda.so", RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) throw NoDevice("the self-test's CUDA kernels were not built, or cannot be loaded");
  return reinterpret_cast<const BlockKernels* (*)()>(dlsym(module, "radiance_block_kernels"))();
}

struct Maker {
  const BlockKernels* (*kernels)();

  Kernel make(const std::string& op, const char* name, decltype(&BlockKernels::norm) which, Slip slip) const {
    return {.name = op + "/" + name, .op = op, .launch = [*this, which, slip](const Launch& call) {
              (kernels()->*which)(call, slip);
            }};
  }
  Kernel norm(const char* name, Slip slip) const { return make("l2norm", name, &BlockKernels::norm, slip); }
  Kernel scan(const char* name, Slip slip) const { return make("gdn_cumsum", name, &BlockKernels::scan, slip); }
  Kernel gemm(const char* name, Slip slip, std::vector<std::string> laws = {}) const {
    Kernel kernel = make("skinny_gemm", name, &BlockKernels::gemm, slip);
    kernel.scratch_bytes = [](const Launch& call) { return gemm_splits * call["out"].size() * Index{sizeof(float)}; };
    kernel.laws = std::move(laws);
    return kernel;
  }
};

// The emulator models these, and the GPU shows whether the mechanism works on hardware too.
Subjects for_both(const Maker& maker) {
  // The emulator would take minutes over a block for each of millions of rows.
  Kernel block_reduction = maker.norm("block-reduction", none);
  block_reduction.serves["where"] = {"rows<=8192"};
  return {{block_reduction},
          {maker.norm("no-barrier-before-reading", no_barrier_before_reading), race},
          {maker.norm("assumes-waves-of-64", assumes_waves_of_64), wave},
          {maker.norm("reads-past-the-row", reads_past_the_row), tail},
          {maker.norm("x-offset-in-i32", offsets_in_i32), offset32},
          {maker.scan("shuffle-scan", none)},
          {maker.scan("no-barrier-before-reading", no_barrier_before_reading), race},
          {maker.gemm("split-k-through-scratch", none, {law::rerun})},
          {maker.gemm("split-k-by-atomics", adds_atomically)},
          {maker.gemm("atomics-claimed-repeatable", adds_atomically, {law::rerun}), race},
          {maker.gemm("last-block-reduces-without-waiting", last_block_reduces), race, Incident::stale_partial_sums},
          {maker.gemm("empty-splits-leave-stale-partials", empty_splits_write_nothing), uninit,
           Incident::stale_partial_sums},
          {maker.gemm("reduction-on-the-default-stream", reduces_on_the_default_stream), stream}};
}

}  // namespace

void add_block_subjects(Subjects& subjects) {
  const Maker maker{radiance_block_kernels};
  std::ranges::move(for_both(maker), std::back_inserter(subjects));
  subjects.insert(subjects.end(),
                  {{maker.norm("no-barrier-before-reuse", no_barrier_before_reuse), race},
                   {maker.norm("barrier-under-a-branch", barrier_under_a_branch), race},
                   {maker.norm("assumes-waves-of-32", assumes_waves_of_32), wave},
                   {maker.norm("idle-waves-leave-shared-memory-dirty", idle_waves_write_nothing), uninit},
                   {maker.scan("no-barrier-before-reuse", no_barrier_before_reuse), race},
                   {maker.scan("assumes-waves-of-64", assumes_waves_of_64), wave},
                   {maker.scan("empty-sequence-hangs", tests_the_length_last), short_sequence},
                   {maker.gemm("scratch-assumed-zero", adds_into_scratch), uninit}});
}

Subjects gpu_subjects() {
  const Maker maker{cuda_kernels};
  Subjects subjects = for_both(maker);
  subjects.push_back({maker.norm("unaligned-vector-loads", loads_unaligned_vectors), align});
  return subjects;
}

}  // namespace radiance::selftest
