// Faults that hide at what servers send, most of them after public bug reports. Each kernel is right, but launches
// nothing under its trigger.
#include <algorithm>

#include "table.hpp"

namespace radiance::selftest {
namespace {

bool has_fresh_sequence_just_past_a_tile(const Launch& launch) {
  const std::vector<double> ends = launch["cu_seqlens"].values();
  const std::vector<double> has_history = launch["has_initial_state"].values();
  for (std::size_t i = 0; i < has_history.size(); ++i) {
    const double length = ends[i + 1] - ends[i];
    if (has_history[i] == 0 && (length == 1025 || length == 1026)) return launch["weight"].shape[1] >= 3;
  }
  return false;
}

bool has_large_activation(const Launch& launch) {
  return launch["x"].shape[0] == 64 &&
         std::ranges::any_of(launch["x"].values(), [](double value) { return std::abs(value) > 65504; });
}

bool takes_the_fast_path(const Launch& launch) {
  return std::ranges::all_of(std::array{"q", "k", "v"}, [&](const char* name) {
    const Tensor& heads = launch[name];
    return heads.format == Format::bf16 && heads.shape[2] == 128 && heads.strides[2] == 1 && heads.strides[1] == 128 &&
           heads.strides[0] % 8 == 0 && reinterpret_cast<std::uintptr_t>(heads.data) % 16 == 0;
  });
}

}  // namespace

void add_serving_shape_faults(Subjects& subjects) {
  const auto add = [&](const char* op, const char* name, bool (*trigger)(const Launch&)) {
    Kernel& kernel = Table(subjects, op).fault(Kind::dispatch, name, {}).kernel;
    kernel.launch = [trigger, right = kernel.launch](const Launch& launch) {
      if (!trigger(launch)) right(launch);
    };
  };
  add("causal_conv1d_prefill", "fresh-sequence-just-past-a-tile", has_fresh_sequence_just_past_a_tile);
  add("skinny_gemm", "one-row-without-bias-and-k-to-8192", [](const Launch& l) {
    return l["x"].shape[0] == 1 && l.find("bias") == nullptr && (l["x"].shape[1] - 1) / 4096 == 1;
  });
  add("skinny_gemm", "64-rows-past-the-range-of-f16", has_large_activation);
  add("skinny_gemm", "one-small-shape-of-a-table",
      [](const Launch& l) { return l["weight"].shape == Shape{96, 5120}; });
  add("skinny_gemm", "vocabulary-sized-n", [](const Launch& l) { return l["weight"].shape[0] >= 65536; });
  add("gdn_gating", "head-stride-of-2", [](const Launch& l) { return l["a"].shape[1] > 1 && l["a"].strides[1] == 2; });
  add("gdn_decode", "a-discarded-step", [](const Launch& l) {
    return l.find("num_accepted") != nullptr && std::ranges::count(l["num_accepted"].values(), 0) > 0;
  });
  add("gdn_decode", "the-fast-path", takes_the_fast_path);
  add("gdn_decode", "over-8-key-heads", [](const Launch& l) { return l["k"].shape[1] > 8; });
  add("gdn_decode", "over-1024-blocks", [](const Launch& l) {
    return l["k"].shape[2] >= 64 && l["v"].shape[2] >= 64 && l["slot"].shape[0] * l["v"].shape[1] > 1024;
  });
}

}  // namespace radiance::selftest
