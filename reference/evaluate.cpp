#include "radiance/reference/evaluate.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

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
    const std::string& name = op_.operands[region.operand].name;
    const auto fill = [&](const Tensor& tensor, const double* from) {
      const Tile tile = cut(tensor, region);
      for (Index row = 0; row < values.rows; ++row) {
        std::byte* const to = const_cast<std::byte*>(tile.data) + row * tile.row_stride;
        for (Index column = 0; column < values.columns; ++column) {
          std::memcpy(to + column * tile.column_stride,
                      from != nullptr ? from + row * values.columns + column : &absent_radius, sizeof(double));
        }
      }
    };
    const auto high = result_.high_nibbles.find(name);
    if (high != result_.high_nibbles.end() && region.origin[high->second.rank()] == 1)
      return fill(high->second, values.mid);
    fill(result_.mid.at(name), values.mid);
    fill(result_.radius.at(name), values.radius);
  }

  const Op& op_;
  const Evaluation& result_;
};

Tensor filled(const Shape& shape, double value) {
  Tensor tensor = Tensor::allocate(Format::f64, shape);
  std::fill_n(reinterpret_cast<double*>(tensor.data), tensor.size(), value);
  return tensor;
}

}  // namespace

Evaluation evaluate(const Call& call, const Recipe& recipe) {
  Evaluation result;
  for (const OperandSpec& spec : call.op().operands) {
    if (spec.direction == Direction::input || !call.capture().outputs.contains(spec.name)) continue;
    const Tensor& output = call.capture().outputs.at(spec.name);
    // Slots that the reference does not mention keep their contents.
    const bool is_state = spec.direction == Direction::state;
    result.mid[spec.name] =
        is_state ? Tensor::from_values(Format::f64, output.shape, call.capture().inputs.at(spec.name).values())
                 : filled(output.shape, NAN);
    result.radius[spec.name] = filled(output.shape, is_state ? 0 : NAN);
    if (is_packed(output.format)) result.high_nibbles[spec.name] = filled(output.shape, NAN);
  }
  Collector collector(call.op(), result);
  Frame frame(call, recipe, collector);
  call.op().reference(frame);
  return result;
}

}  // namespace radiance
