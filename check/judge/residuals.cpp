#include "residuals.hpp"

#include <cmath>
#include <numeric>

namespace radiance {
namespace {

// The deviation is White's estimate, which lets each element have a variance of its own.
Slope slope_of(const std::vector<double>& errors, const std::vector<double>& direction) {
  const auto total = [&](auto term) {
    double sum = 0;
    for (std::size_t i = 0; i < errors.size(); ++i)
      sum += std::isfinite(errors[i] + direction[i]) ? term(errors[i], direction[i]) : 0;
    return sum;
  };
  const double size = total([](double, double d) { return d * d; });
  const double value = total([](double e, double d) { return e * d; }) / size;
  return {value,
          5 * std::sqrt(total([=](double e, double d) { return (e - value * d) * (e - value * d) * d * d; })) / size};
}

double dot(const double* left, const double* right, Index count) {
  return std::inner_product(left, left + count, right, 0.0);
}

// Between a row and the one before it.
double cosine(const double* row, Index count) {
  return std::abs(dot(row, row - count, count)) /
         std::sqrt(dot(row, row, count) * dot(row - count, row - count, count));
}

}  // namespace

Residuals::Residuals(const Call& call, const Recipe& recipe, const std::optional<Focus>& focus) : call_(call) {
  const Variation part{focus};
  Frame frame(call, recipe, *this, Effort::exact, part);
  call.op().reference(frame);
}

void Residuals::expect(const Region& region, const Balls& values) {
  const Tensor& tensor = *call_.output({region.operand});
  if (!is_float(tensor.format) || tensor.element_bytes() < 2) return;
  const Balls observed = load(cut(tensor, region));
  Output& output = outputs_[region.operand];
  const std::size_t first = output.errors.size();
  output.right.insert(output.right.end(), values.mid, values.mid + values.size());
  for (Index i = 0; i < values.size(); ++i) output.errors.push_back(observed.mid[i] - values.mid[i]);
  // Two random rows of 16 have a cosine above 0.8 once in 10,000 times. Rows that are alike themselves round alike.
  const Index count = values.columns;
  for (Index row = 1; values.plausible != nullptr && count >= 16 && row < values.rows; ++row) {
    const double* const errors = output.errors.data() + first + row * count;
    const double squares = dot(errors, errors, count);
    if (!std::isfinite(squares)) continue;
    squares_ += squares;
    if (!(cosine(errors, count) > 0.8 && cosine(values.mid + row * count, count) < 0.7)) continue;
    alike_squares_ += squares;
    ++alike_pairs_;
  }
}

double Residuals::expect_noisy(const Region& region, const NoisyTile& tile) {
  expect(region, tile.values);
  return 0;
}

void Residuals::join(Sink& forked) {
  const auto& from = dynamic_cast<Residuals&>(forked);
  for (const auto& [operand, part] : from.outputs_) {
    Output& output = outputs_[operand];
    output.errors.insert(output.errors.end(), part.errors.begin(), part.errors.end());
    output.right.insert(output.right.end(), part.right.begin(), part.right.end());
  }
  squares_ += from.squares_;
  alike_squares_ += from.alike_squares_;
  alike_pairs_ += from.alike_pairs_;
}

std::map<int, Gain> Residuals::gains() const {
  std::map<int, Gain> found;
  for (const auto& [operand, output] : outputs_) {
    Slope slope = slope_of(output.errors, output.right);
    // The factor is rounded to f32 a few times.
    slope.doubt += 0x1p-22;
    const double factor = 1 + slope.value;
    // The factor may have met a value that was rounded already. Below a ULP, that would describe truncation too.
    const double step = ulp(call_.output({operand})->format, 1);
    const double before = std::abs(slope.value) > step ? step / 2 : 0;
    if (slope.is_clear() && std::abs(factor) > 64 * slope.doubt)
      found[operand] = {factor, slope.doubt / std::abs(factor) + before};
  }
  return found;
}

Slope Residuals::toward(const Residuals& other) const {
  std::vector<double> errors;
  std::vector<double> direction;
  for (const auto& [operand, output] : outputs_) {
    const auto moved = other.outputs_.find(operand);
    if (moved == other.outputs_.end() || moved->second.right.size() != output.right.size()) return {};
    errors.insert(errors.end(), output.errors.begin(), output.errors.end());
    for (std::size_t i = 0; i < output.right.size(); ++i) direction.push_back(moved->second.right[i] - output.right[i]);
  }
  return slope_of(errors, direction);
}

}  // namespace radiance
