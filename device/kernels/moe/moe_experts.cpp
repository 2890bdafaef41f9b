// A plain subject for the oracle, and not tuned. One launch makes the hidden values, in scratch, and another the
// outputs. A thread takes one of either.
#include "../codes.hpp"
#include "../gdn/gates.hpp"
#include "../kernels.hpp"
#include "radiance/core/error.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

struct ExpertIds {
  Integers<int> ids, places;

  RADIANCE_DEVICE int operator()(int token, int choice) const {
    const int id = ids(token, choice);
    return id < 0 ? id : places.value_or(id, id);
  }
};

// One of the two products, on its own.
struct Stage {
  static constexpr int threads = 64;

  View x, weights, out;
  ExpertIds ids;
  ScaledMatrix matrix;
  Index count;
  int choices, width;

  RADIANCE_DEVICE void operator()() const {
    const Index item = Index{block_index().x} * threads + thread_index();
    const int token = static_cast<int>(item / width / choices);
    const int choice = static_cast<int>(item / width % choices);
    const int expert = item < count ? ids(token, choice) : -1;
    if (expert < 0) return;
    const int row = static_cast<int>(item % width);
    const float sum = matrix.dot(expert, row, [&](int i) { return weights ? x(token, choice, i) : x(token, i); });
    out.store(weights ? sum * weights(token, choice) : sum, token, choice, row);
  }
};

struct Hidden {
  static constexpr int threads = 64;

  View x;
  ExpertIds ids;
  ScaledMatrix w13;
  float* hidden;
  Index count;
  int choices, width;
  bool is_silu, uses_erf;

  RADIANCE_DEVICE void operator()() const {
    const Index item = Index{block_index().x} * threads + thread_index();
    const int pair = static_cast<int>(item / width);
    const int expert = item < count ? ids(pair / choices, pair % choices) : -1;
    if (expert < 0) return;
    const auto token = [&](int channel) { return x(pair / choices, channel); };
    const float gate = w13.dot(expert, static_cast<int>(item % width), token);
    const float up = w13.dot(expert, static_cast<int>(item % width) + width, token);
    const float share = uses_erf ? (1 + erff(gate * 0.70710678F)) / 2
                                 : sigmoid(is_silu ? gate : 1.5957691F * (gate + 0.044715F * gate * gate * gate));
    hidden[item] = gate * share * up;
  }
};

struct Output {
  static constexpr int threads = 64;

  View weights, out;
  ExpertIds ids;
  ScaledMatrix w2;
  const float* hidden;
  Index count;
  int choices, channels;

  RADIANCE_DEVICE void operator()() const {
    const Index item = Index{block_index().x} * threads + thread_index();
    if (item >= count) return;
    const int token = static_cast<int>(item / channels);
    const int channel = static_cast<int>(item % channels);
    float sum = 0;
    for (int choice = 0; choice < choices; ++choice) {
      const float* const own = hidden + (Index{token} * choices + choice) * w2.columns;
      if (const int expert = ids(token, choice); expert >= 0)
        sum = multiply_add(weights(token, choice), w2.dot(expert, channel, [&](int i) { return own[i]; }), sum);
    }
    out.store(sum, token, channel);
  }
};

Index hidden_values(const Launch& call) {
  return call.word("stage") == "all" ? call["ids"].size() * call["w13"].shape[1] / 2 : 0;
}

void launch_experts(const Launch& call) {
  if (call.word("activation_group") != "none") throw Decline("it does not quantise its inputs");
  auto* const hidden = reinterpret_cast<float*>(call.scratch);
  const ExpertIds ids{Integers<int>(&call["ids"]), Integers<int>(call.find("expert_map"))};
  const int choices = extent(call, "ids", 1);
  if (call.word("stage") != "all") {
    const std::string name = call.word("stage") == "up" ? "w13" : "w2";
    return launch(call.stream, {blocks_for(call["out"].size(), Stage::threads)},
                  Stage{View(call["x"]), View(name == "w2" ? &call["weights"] : nullptr), View(call["out"]), ids,
                        ScaledMatrix(call[name], call.find(name + "_scale")), call["out"].size(), choices,
                        extent(call, "out", 2)});
  }
  const std::string& activation = call.word("activation");
  launch(call.stream, {blocks_for(hidden_values(call), Hidden::threads)},
         Hidden{View(call["x"]), ids, ScaledMatrix(call["w13"], call.find("w13_scale")), hidden, hidden_values(call),
                choices, extent(call, "w13", 1) / 2, activation == "silu", activation == "gelu"});
  launch(call.stream, {blocks_for(call["out"].size(), Output::threads)},
         Output{View(call["weights"]), View(call["out"]), ids, ScaledMatrix(call["w2"], call.find("w2_scale")), hidden,
                call["out"].size(), choices, extent(call, "out", 1)});
}

}  // namespace

void add_moe_experts(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "moe_experts",
                     .op = "moe_experts",
                     .launch = launch_experts,
                     .scratch_bytes = [](const Launch& call) { return 4 * hidden_values(call); },
                     .recipe = "plain",
                     .serves = {{"stage", {"all", "all", "up", "down"}}, {"expert_map", {"no", "no", "yes"}}},
                     .laws = unsplit_laws()});
}

}  // namespace radiance::kernels
