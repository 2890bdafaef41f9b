#include "lost_terms.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace radiance {
namespace {

constexpr Index wanted_rows = 48;

// Each output allows a range of gains. Where they have one in common, that is far sharper than their mean.
struct RowGain {
  double low = -HUGE_VAL;
  double high = HUGE_VAL;
  double sum = 0;
  double count = 0;
  RowError error;

  void add(double value, double right, double step) {
    const double gain = value / right - 1;
    const double doubt = std::abs(step / right) / 2 + 0x1p-21;
    *this = {std::max(low, gain - doubt), std::min(high, gain + doubt), sum + gain, count + 1, error};
    error.error += (value - right) * (value - right);
    error.size += right * right;
    error.along += (value - right) * right;
  }
  /// Whether one factor gives the very outputs, or a fair part of their errors.
  bool is_scaled() const { return low <= high || 16 * error.along * error.along >= error.error * error.size; }
  double estimate() const { return low <= high ? (low + high) / 2 : sum / count; }
};
using Rows = std::map<Shape, RowGain>;

class RowGains final : public Sink {
 public:
  RowGains(const Call& call, Operand output) : tensor_(*call.output(output)), output_(output) {}

  void expect(const Region& region, const Balls& values) override {
    if (region.operand != output_.id || region.column_axis != tensor_.rank() - 1) return;
    const Balls observed = load(cut(tensor_, region));
    for (Index row = 0; row < values.rows; ++row) {
      RowGain gain;
      for (Index i = row * values.columns; i < (row + 1) * values.columns; ++i) {
        if (std::abs(values.mid[i]) >= smallest_normal(tensor_.format) &&
            std::isfinite(values.mid[i] + observed.mid[i]))
          gain.add(observed.mid[i], values.mid[i], ulp(tensor_.format, observed.mid[i]));
      }
      const Position position = region.position(row, 0);
      if (gain.count > 0) rows.emplace(Shape(position.begin(), position.begin() + tensor_.rank() - 1), gain);
    }
  }
  void expect_bits(const Region& /*region*/, const Tile& /*source*/) override {}
  double expect_noisy(const Region& /*region*/, const NoisyTile& /*tile*/) override { return 0; }
  void expect_noisy_total(const Region& /*region*/, Noise /*noise*/, double /*squared_error*/) override {}
  std::unique_ptr<Sink> fork() override {
    auto forked = std::make_unique<RowGains>(*this);
    forked->rows.clear();
    return forked;
  }
  void join(Sink& forked) override { rows.merge(dynamic_cast<RowGains&>(forked).rows); }

  Rows rows;

 private:
  const Tensor& tensor_;
  Operand output_;
};

// For each row, the share of its squares that lies before each column.
std::vector<std::vector<double>> shares_before(const Tensor& tensor, const Rows& rows) {
  std::vector<std::vector<double>> shares;
  for (const auto& [index, gain] : rows) {
    Tensor row = tensor;
    for (const Index at : index) row = row.select(0, at);
    std::vector<double>& own = shares.emplace_back(1, 0.0);
    for (const double value : row.values()) own.push_back(own.back() + value * value);
    for (const double total = own.back(); double& share : own) share /= total;
  }
  return shares;
}

// The means go first: rows of poison have equal shares, and cancellation would make up a correlation.
double covariance(const std::vector<double>& a, const std::vector<double>& b) {
  const auto mean = [](const auto& all) {
    return std::reduce(all.begin(), all.end()) / static_cast<double>(all.size());
  };
  const auto product = [left = mean(a), right = mean(b)](double x, double y) { return (x - left) * (y - right); };
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus(), product);
}

// A share that is lost or repeated moves its row by half as much. One row of few values correlates too, but with a
// slope of one rounding.
double correlation(const std::vector<double>& gains, const std::vector<double>& shares) {
  const double joint = std::abs(covariance(gains, shares));
  const double spread = covariance(shares, shares);
  return joint >= spread / 8 ? joint / std::sqrt(covariance(gains, gains) * spread) : 0;
}

// Whether losing those shares of their sums gives the rows their very outputs, and many need that. An eps may spoil a
// few.
bool is_matched(const Rows& rows, const std::vector<double>& lost) {
  Index telling = 0;
  Index misfits = 0;
  for (auto share = lost.begin(); const auto& [index, gain] : rows) {
    const double predicted = 1 / std::sqrt(1 - *share++) - 1;
    const bool fits = gain.low <= predicted && predicted <= gain.high;
    misfits += fits ? 0 : 1;
    telling += fits && gain.low > 0 ? 1 : 0;
  }
  return telling >= 8 && 8 * misfits <= telling;
}

}  // namespace

// Among n rows, a correlation r comes by chance with a probability below (1 - r^2)^((n - 2) / 2). Rows that differ in
// kind can give a weak one that is no chance, so it must also be strong.
std::optional<Span> terms_lost_by_a_norm(const Trials& trials, const Recipe& recipe, Operand output) {
  const Call& call = trials.call();
  const Shape& shape = call.output(output)->shape;
  if (shape.size() < 2 || shape.back() <= Leeway::short_sum || !is_float(call.output(output)->format) ||
      call.op()[output].direction == Direction::state)
    return std::nullopt;
  RowGains sink(call, output);
  for (Index part = 0; part < wanted_rows && std::ssize(sink.rows) < wanted_rows; ++part) {
    Focus focus{(static_cast<double>(part) + 0.5) / wanted_rows, output, Shape(shape.size())};
    Index row = (2 * part + 1) * (element_count(shape) / shape.back()) / (2 * wanted_rows);
    for (Index axis = std::ssize(shape) - 2; axis >= 0; row /= shape[axis--]) focus.index[axis] = row % shape[axis];
    const Variation variation{focus};
    Frame frame(call, recipe, sink, Effort::exact, variation);
    call.op().reference(frame);
  }
  std::vector<double> gains;
  for (const auto& [index, gain] : sink.rows) gains.push_back(gain.estimate());
  const double chance = 1e-7 / static_cast<double>(shape.back());
  const auto scaled = std::ranges::count_if(sink.rows, [](const auto& row) { return row.second.is_scaled(); });
  if (gains.size() < 4 || 2 * scaled < std::ssize(gains)) return std::nullopt;
  double best = std::max(0.9, std::sqrt(1 - std::pow(chance, 2 / static_cast<double>(gains.size() - 2))));
  std::optional<Span> found;
  std::vector<double> lost(gains.size());
  for (const Tensors* tensors : {&call.capture().inputs, &call.capture().outputs}) {
    for (const auto& [name, tensor] : *tensors) {
      if (tensor.shape != shape) continue;
      const std::vector<std::vector<double>> shares = shares_before(tensor, sink.rows);
      for (Index count = 1; count <= std::min<Index>(128, shape.back() / 16); count *= 2) {
        for (Index first = 0; first + count <= shape.back(); first += count) {
          std::ranges::transform(shares, lost.begin(),
                                 [&](const auto& row) { return row[first + count] - row[first]; });
          if (is_matched(sink.rows, lost)) return Span{first, count};
          if (const double r = correlation(gains, lost); r > best)
            std::tie(best, found) = std::pair(r, Span{first, count});
        }
      }
    }
  }
  return found;
}

}  // namespace radiance
