// Kernels whose every result is within bounds. They are faults only because they promise the same bits. Each claims
// every law, as a real kernel would, so few of its cases test the one that it breaks.
#include "table.hpp"

namespace radiance::selftest {
namespace {

void own_path_for_one_token(Design& design, const Task& task) {
  if (task.tokens.count == 1) design.dot = pairwise;
}

void own_path_when_strided(Design& design, const Task& task) {
  if (!task.launch["x"].is_dense()) design.dot = in_order;
}

}  // namespace

void add_law_subjects(Subjects& subjects) {
  constexpr Incident incident = Incident::decode_and_verify_differ;
  const std::vector<std::string> all_but_split{law::rerun, law::graph, law::layout, law::padding, law::batch};

  const Table gemm(subjects, "skinny_gemm");
  gemm.fault(Kind::precision, "one-token-rounds-differently", {.dispatch = own_path_for_one_token}, incident)
      .kernel.laws = all_but_split;
  gemm.legal("own-path-for-one-token", {.dispatch = own_path_for_one_token});
  gemm.legal("keeps-its-laws", {}).kernel.laws = all_but_split;

  const Table decode(subjects, "gdn_decode");
  // An f32 pool is what makes the law 'split' true of a right kernel, so nothing else can fail this one.
  Kernel& unlawful =
      decode.fault(Kind::precision, "one-token-rounds-differently", {.dispatch = own_path_for_one_token}, incident)
          .kernel;
  unlawful.laws = law::all();
  subjects.back().is_blind_spot = true;
  unlawful.serves = {{"state_dtype", {"f32"}}};
  Kernel& lawful = decode.legal("keeps-its-laws", {}).kernel;
  lawful.laws = law::all();
  // A 16-bit pool rounds the state between two calls, but not within one.
  lawful.serves = {{"state_dtype", {"f32"}}};

  const Table norm(subjects, "gated_rmsnorm");
  norm.fault(Kind::stride, "strided-rows-round-differently", {.dispatch = own_path_when_strided}).kernel.laws =
      all_but_split;

  Table(subjects, "causal_conv1d_prefill").legal("keeps-its-laws", {}).kernel.laws = law::all();
  Table(subjects, "gdn_prefill").legal("keeps-its-laws", {.chunk = 0}).kernel.laws = law::all();
}

}  // namespace radiance::selftest
