// A team takes a token, and finds one expert in each round. It is a plain subject for the oracle, and not tuned.
#include "../sampling/choice.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

struct Route {
  static constexpr int threads = Teams::threads;
  using Shared = Teams::Shared;

  View logits, bias, ids, weights;
  Teams teams;
  int experts, k;
  bool is_softmax, renormalizes;

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const int token = teams.row();
    const int count = token < teams.rows ? experts : 0;
    float top = 0;
    float total = 0;
    if (is_softmax) {
      top = next_best(teams, shared, count, [&](int e) { return fmaxf(logits(token, e), -HUGE_VALF); }).key;
      for (int e = teams.lane(); e < count; e += teams.lanes) total += fast_exp(logits(token, e) - top);
      total = teams.reduce(shared, total, Sum());
    }
    const auto score = [&](int e) {
      return is_softmax ? fast_exp(logits(token, e) - top) / total : sigmoid(logits(token, e));
    };
    const auto key = [&](int e) { return fmaxf(score(e) + (bias ? bias(e) : 0), -HUGE_VALF); };
    const bool writes = count > 0 && teams.lane() == 0;
    Choice choice{HUGE_VALF, -1};
    float chosen = 0;
    for (int i = 0; i < k; ++i) {
      choice = next_best(teams, shared, count, key, choice);
      if (!writes) continue;
      store_index(ids, choice.position, token, i);
      weights.store(score(choice.position), token, i);
      chosen += score(choice.position);
    }
    for (int i = 0; i < k && writes && renormalizes; ++i) weights.store(weights(token, i) / chosen, token, i);
  }
};

void launch_route(const Launch& call) {
  if (call["weights"].format != Format::f32) throw Decline("weights must be f32");
  const int experts = extent(call, "logits", 1);
  const Teams teams(extent(call, "logits", 0), experts / 64);
  launch(call.stream, {teams.blocks()},
         Route{View(call["logits"]), View(call.find("bias")), View(call["ids"]), View(call["weights"]), teams, experts,
               extent(call, "ids", 1), call.word("scoring") == "softmax", call.word("renormalize") == "1"});
}

}  // namespace

void add_moe_route(std::vector<Kernel>& kernels) {
  kernels.push_back(
      {.name = "moe_route", .op = "moe_route", .launch = launch_route, .recipe = "plain", .laws = unsplit_laws()});
}

}  // namespace radiance::kernels
