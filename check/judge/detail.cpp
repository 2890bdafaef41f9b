#include "detail.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "comparator.hpp"

namespace radiance {
namespace {

// A NaN where a number belongs counts as this far away, which is more than any two f32 values are.
constexpr std::uint64_t farthest = std::uint64_t{1} << 32;

struct Spread {
  std::vector<double> heat;
  std::vector<Index> histogram;
};

template <class T, class Combine>
void fold(std::vector<T>& into, const std::vector<T>& from, Combine combine) {
  into.resize(std::max(into.size(), from.size()));
  std::transform(from.begin(), from.end(), into.begin(), into.begin(), combine);
}

class Distances final : public Sink {
 public:
  explicit Distances(const Call& call) : call_(call), spreads_(call.op().operands.size()) {}

  void expect(const Region& region, const Balls& values) override {
    const Tensor& tensor = *call_.output({region.operand});
    const Tile tile = cut(tensor, region);
    const Balls observed = load(tile);
    const Narrow to{.format = tile.format, .saturates = call_.op().operands[region.operand].saturates};
    const Balls accepted = accepted_values(values.mid, nullptr, values.size(), to);
    const Grid grid(tensor.shape);
    Spread& spread = spreads_[region.operand];
    if (spread.heat.empty()) {
      const CellMap map = Grid::empty_map(call_, {region.operand});
      spread = {std::vector<double>(map.rows * map.columns), std::vector<Index>(std::bit_width(farthest) + 1)};
    }
    for (Index i = 0; i < values.size(); ++i) {
      if (std::isnan(values.mid[i])) continue;
      std::uint64_t ulps = 0;
      const double nearest = accepted.mid[values.size() + i];
      if (observed.mid[i] != nearest) {
        const auto steps =
            ulp_distance(tile.format, encode(tile.format, observed.mid[i]), encode(tile.format, nearest));
        ulps = std::min(steps.value_or(farthest), farthest);
        double& heat = spread.heat[grid.cell_of(region.position(i / tile.columns, i % tile.columns))];
        heat = std::max(heat, static_cast<double>(ulps));
      }
      ++spread.histogram[std::bit_width(ulps)];
    }
  }
  void expect_bits(const Region& region, const Tile& source) override { expect(region, load(source)); }
  double expect_noisy(const Region& region, const NoisyTile& tile) override {
    expect(region, tile.values);
    return 0;
  }
  void expect_noisy_total(const Region& /*region*/, Noise /*noise*/, double /*squared_error*/) override {}

  std::unique_ptr<Sink> fork() override { return std::make_unique<Distances>(call_); }
  void join(Sink& forked) override {
    for (std::size_t id = 0; id < spreads_.size(); ++id) {
      const Spread& from = dynamic_cast<Distances&>(forked).spreads_[id];
      fold(spreads_[id].heat, from.heat, [](double left, double right) { return std::max(left, right); });
      fold(spreads_[id].histogram, from.histogram, std::plus());
    }
  }

  const Spread& operator[](Operand operand) const { return spreads_[operand.id]; }

 private:
  const Call& call_;
  std::vector<Spread> spreads_;
};

}  // namespace

void add_detail(const Call& call, const Recipe& recipe, Verdict& verdict) {
  Distances distances(call);
  Frame frame(call, recipe, distances);
  call.op().reference(frame);
  for (OutputSummary& output : verdict.outputs) {
    const Operand operand = call.op().find_operand(output.operand).value();
    if (distances[operand].heat.empty()) continue;
    output.heat = Grid::empty_map(call, operand);
    output.heat.cells = distances[operand].heat;
    output.ulp_histogram = distances[operand].histogram;
    while (!output.ulp_histogram.empty() && output.ulp_histogram.back() == 0) output.ulp_histogram.pop_back();
  }
}

}  // namespace radiance
