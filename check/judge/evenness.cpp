#include "evenness.hpp"

#include <algorithm>
#include <cmath>

namespace radiance {
namespace {

// One rounded step whose effect varies, such as a gate's, uses less than this of a bound that lets every step lose.
// Below it, errors must be rarer to count as uneven.
constexpr float large_share = 1.0F / 16;
// As far apart as a rounding to bf16 and one to twice its bits.
constexpr float most_spread = 256;

// The share of its bound that each element uses. One that is exactly right had nothing to round, and says nothing.
class Shares final : public Sink {
 public:
  explicit Shares(const Call& call) : call_(call) {}

  void expect(const Region& region, const Balls& values) override {
    const Tensor& tensor = *call_.output({region.operand});
    if (!is_float(tensor.format) || tensor.element_bytes() < 2 || values.radius == nullptr) return;
    const Balls observed = load(cut(tensor, region));
    std::vector<float>& shares = of_output[region.operand];
    for (Index i = 0; i < values.size(); ++i) {
      const double share =
          std::abs(observed.mid[i] - values.mid[i]) / (values.radius[i] + ulp(tensor.format, values.mid[i]));
      if (share > 0 && std::isfinite(share)) shares.push_back(static_cast<float>(share));
    }
  }
  void expect_bits(const Region& /*region*/, const Tile& /*source*/) override {}
  double expect_noisy(const Region& /*region*/, const NoisyTile& /*tile*/) override { return 0; }
  void expect_noisy_total(const Region& /*region*/, Noise /*noise*/, double /*squared_error*/) override {}
  std::unique_ptr<Sink> fork() override { return std::make_unique<Shares>(call_); }
  void join(Sink& forked) override {
    for (const auto& [operand, more] : dynamic_cast<Shares&>(forked).of_output)
      of_output[operand].insert(of_output[operand].end(), more.begin(), more.end());
  }

  std::map<int, std::vector<float>> of_output;

 private:
  const Call& call_;
};

}  // namespace

bool has_uneven_errors(const Trials& trials, const Fit& failed, const Recipe& coarse) {
  const auto add = [&](const std::optional<Focus>& part, Shares& sink) {
    const Variation variation{part};
    Frame frame(trials.call(), coarse, sink, Effort::exact, variation);
    trials.call().op().reference(frame);
  };
  Shares sampled(trials.call());
  Shares around_worst(trials.call());
  const std::vector<std::optional<Focus>> samples = trials.samples();
  for (const std::optional<Focus>& part : samples) add(part, sampled);
  if (const std::optional<Focus> worst = failed.comparator->worst_place(); worst && samples.front())
    add(worst, around_worst);
  return std::ranges::any_of(sampled.of_output, [&](auto& output) {
    const auto& [operand, shares] = output;
    const Comparison& whole = (*failed.comparator)[{operand}];
    if (shares.empty() || whole.screen.outside == 0) return false;
    const std::vector<float>& more = around_worst.of_output[operand];
    const float worst = std::max(std::ranges::max(shares), more.empty() ? 0 : std::ranges::max(more));
    const auto near = [&](const std::vector<float>& some) {
      return static_cast<double>(std::ranges::count_if(some, [&](float each) { return each * most_spread >= worst; }));
    };
    // The samples stand for the whole output, and the worst part only for itself.
    const double fraction =
        near(shares) / static_cast<double>(shares.size()) + near(more) / static_cast<double>(whole.computed);
    return fraction * (worst > large_share ? 3 : 12) < 1;
  });
}

}  // namespace radiance
