// A team takes a whole row. These are plain subjects for the oracle, and not tuned.
#include "choice.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

struct Argmax {
  static constexpr int threads = Teams::threads;
  using Shared = Teams::Shared;

  View logits, index;
  Teams teams;
  int vocabulary;
  bool nan_wins;

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const int row = teams.row();
    const int count = row < teams.rows ? vocabulary : 0;
    const auto is_nan = [&](int i) { return logits(row, i) != logits(row, i) ? 1.0F : 0.0F; };
    Choice best = next_best(teams, shared, count, [&](int i) { return fmaxf(logits(row, i), -HUGE_VALF); });
    if (nan_wins) {
      const Choice first_nan = next_best(teams, shared, count, is_nan);
      if (first_nan.key > 0) best = first_nan;
    }
    if (count > 0 && teams.lane() == 0) store_index(index, best.position, row);
  }
};

void launch_argmax(const Launch& call) {
  const int vocabulary = extent(call, "logits", 1);
  const Teams teams(extent(call, "logits", 0), vocabulary / 8);
  launch(call.stream, {teams.blocks()},
         Argmax{View(call["logits"]), View(call["index"]), teams, vocabulary, call.word("nan") == "wins"});
}

// Each entry has a rank that orders it by its logit, and then by its position. A cut is found one bit at a time.
struct TopKTopP {
  static constexpr int threads = Teams::threads;
  using Shared = Teams::Shared;

  View logits, p;
  Integers<int> k;
  Teams teams;
  int vocabulary, position_bits;

  RADIANCE_DEVICE std::uint64_t rank(float logit, int position) const {
    const auto bits = bit_cast<std::uint32_t>(logit + 0.0F);
    return std::uint64_t{bits >> 31 != 0 ? ~bits : bits | 1U << 31} << position_bits | (vocabulary - 1 - position);
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const int row = smaller(teams.row(), teams.rows - 1);
    const int count = teams.row() < teams.rows ? vocabulary : 0;
    const auto logit = [&](int i) -> float& { return *logits.at<float>(row, i); };
    const auto total_from = [&](std::uint64_t cut, const auto& measure) {
      float total = 0;
      for (int i = teams.lane(); i < count; i += teams.lanes) total += rank(logit(i), i) >= cut ? measure(logit(i)) : 0;
      return teams.reduce(shared, total, Sum());
    };
    const auto highest_cut = [&](float wanted, const auto& measure) {
      std::uint64_t cut = 0;
      for (std::uint64_t bit = std::uint64_t{1} << (31 + position_bits); bit != 0; bit /= 2)
        cut |= total_from(cut | bit, measure) >= wanted ? bit : 0;
      return cut;
    };
    std::uint64_t cut = k.data != nullptr ? highest_cut(static_cast<float>(k(row)), [](float) { return 1.0F; }) : 0;
    if (p) {
      const float top = next_best(teams, shared, count, [&](int i) { return fmaxf(logit(i), -HUGE_VALF); }).key;
      const auto mass = [=](float value) { return fast_exp(value - top); };
      // The largest logit alone has a mass of 1.
      cut = larger(cut, highest_cut(fmaxf(p(row) * total_from(cut, mass), 0.5F), mass));
    }
    for (int i = teams.lane(); i < count; i += teams.lanes) {
      if (rank(logit(i), i) < cut) logit(i) = -HUGE_VALF;
    }
  }
};

void launch_top_k_top_p(const Launch& call) {
  if (call["logits"].format != Format::f32) throw Decline("logits must be f32");
  const int vocabulary = extent(call, "logits", 1);
  const Teams teams(extent(call, "logits", 0), vocabulary / 64);
  launch(call.stream, {teams.blocks()},
         TopKTopP{View(call["logits"]), View(call.find("p")), Integers<int>(call.find("k")), teams, vocabulary,
                  static_cast<int>(std::bit_width<unsigned>(vocabulary))});
}

}  // namespace

void add_sampling(std::vector<Kernel>& kernels) {
  kernels.push_back(
      {.name = "argmax", .op = "argmax", .launch = launch_argmax, .recipe = "plain", .laws = unsplit_laws()});
  kernels.push_back({.name = "top_k_top_p",
                     .op = "top_k_top_p",
                     .launch = launch_top_k_top_p,
                     .recipe = "plain",
                     .laws = unsplit_laws()});
}

}  // namespace radiance::kernels
