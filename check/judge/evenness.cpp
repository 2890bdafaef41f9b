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
  std::vector<std::optional<Focus>> parts = trials.samples();
  if (const std::optional<Focus> worst = failed.comparator->worst_place(); worst && parts.front())
    parts.push_back(worst);
  Shares sink(trials.call());
  for (const std::optional<Focus>& part : parts) {
    const Variation variation{part};
    Frame frame(trials.call(), coarse, sink, Effort::exact, variation);
    trials.call().op().reference(frame);
  }
  return std::ranges::any_of(sink.of_output, [&](auto& output) {
    auto& [operand, shares] = output;
    if (shares.empty() || (*failed.comparator)[{operand}].screen.outside == 0) return false;
    const float worst = std::ranges::max(shares);
    const Index near = std::ranges::count_if(shares, [&](float share) { return share * most_spread >= worst; });
    return near * (worst > large_share ? 3 : 12) < std::ssize(shares);
  });
}

}  // namespace radiance
