#include "radiance/reference/evaluate.hpp"

#include <cmath>

#include "radiance/reference/frame.hpp"

namespace radiance {
namespace {

// Tasks write to separate elements, so forks share the tensors.
class Collector final : public Sink {
 public:
  Collector(const Op& op, const Evaluation& result) : op_(op), result_(result) {}

  void expect(const Region& region, const Balls& values) override { write(region, values, 0); }
  void expect_bits(const Region& region, const Tile& source) override { write(region, load(source).midpoints(), 0); }
  double expect_noisy(const Region& region, const NoisyTile& tile) override {
    write(region, tile.values.midpoints(), NAN);
    return 0;
  }
  void expect_noisy_total(const Region& /*region*/, Noise /*noise*/, double /*squared_error*/) override {}
  std::unique_ptr<Sink> fork() override { return std::make_unique<Collector>(op_, result_); }
  void join(Sink& /*forked*/) override {}

 private:
  void write(const Region& region, const Balls& values, double absent_radius) const {
    const Tensor& mid = result_.mid.at(op_.operands[region.operand].name);
    const Tensor& radius = result_.radius.at(op_.operands[region.operand].name);
    for (Index i = 0; i < values.size(); ++i) {
      const Position position = region.position(i / values.columns, i % values.columns);
      store_bits(mid.address(position), 8, encode(Format::f64, values.mid[i]));
      store_bits(radius.address(position), 8,
                 encode(Format::f64, values.radius != nullptr ? values.radius[i] : absent_radius));
    }
  }

  const Op& op_;
  const Evaluation& result_;
};

}  // namespace

Evaluation evaluate(const Call& call, const Recipe& recipe) {
  Evaluation result;
  for (const OperandSpec& spec : call.op().operands) {
    if (spec.direction == Direction::input) continue;
    const Tensor& output = call.capture().outputs.at(spec.name);
    // Slots that the reference does not mention keep their contents.
    const bool is_state = spec.direction == Direction::state;
    const std::vector<double> blank(output.size(), is_state ? 0 : NAN);
    result.mid[spec.name] =
        Tensor::from_values(Format::f64, output.shape, is_state ? call.capture().inputs.at(spec.name).values() : blank);
    result.radius[spec.name] = Tensor::from_values(Format::f64, output.shape, blank);
  }
  Collector collector(call.op(), result);
  Frame frame(call, recipe, collector);
  call.op().reference(frame);
  return result;
}

}  // namespace radiance
