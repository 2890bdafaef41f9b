#include "noise.hpp"

#include <algorithm>

namespace radiance {

// A sum of n squared normal errors exceeds 1 + 2 sqrt(x / n) + 2 x / n times its mean with probability below e^-x
// (Laurent and Massart, 2000). Rounding errors are bounded, so their tails are lighter than that. x = 18 is one in
// 7e7. The factor 5/4 is the model's allowance for kernels that narrow at other points: half as many narrowings again.
double Noise::limit() const {
  const double x_per_term = 18 / terms;
  return 1.25 * std::sqrt(1 + 2 * std::sqrt(x_per_term) + 2 * x_per_term);
}

namespace numerics {

const double* normals(Random& random, Index count) {
  static const std::vector<double> table = [] {
    Random source(0);
    std::vector<double> values(1 << 14);
    for (double& value : values) value = (source.normal() + source.normal() + source.normal() + source.normal()) / 2;
    return values;
  }();
  return table.data() + random.between(0, std::ssize(table) - count);
}

template <class T>
double Steadiness::add_row(const T* probed, double local, double identity) {
  const Index probes = std::ssize(probe_energy_);
  const double propagated = squares(probed, probes) / static_cast<double>(probes);
  if (!std::isfinite(local + propagated)) return infinity;
  for (Index i = 0; i < probes; ++i) probe_energy_[i] += probed[i] * probed[i];
  locals_.emplace_back(std::isnan(identity) || identity == 0 ? 1 : identity, local);
  cross_ += 2 * local * propagated;
  variance_ += local + propagated;
  return local + propagated;
}
template double Steadiness::add_row(const float*, double, double);
template double Steadiness::add_row(const double*, double, double);

// A probe is one column, so it shows how the sum would vary if all columns erred together. They can where a rounded
// coefficient multiplies a whole row. Errors of single elements are independent across columns, and average out.
void Steadiness::weigh(double coefficient_share, double spread) {
  const double together = coefficient_share * coefficient_share;
  weighted_factor_ = variance_ * (together + (1 - together) / spread);
}

void Steadiness::merge(const Steadiness& other) {
  for (std::size_t i = 0; i < probe_energy_.size(); ++i) probe_energy_[i] += other.probe_energy_[i];
  locals_.insert(locals_.end(), other.locals_.begin(), other.locals_.end());
  variance_ += other.variance_;
  cross_ += other.cross_;
  weighted_factor_ += other.weighted_factor_;
}

// Satterthwaite's rule: a sum of n equal squares has a variance of 2 mean^2 / n.
Noise Steadiness::noise() const {
  const Index probes = std::ssize(probe_energy_);
  const double* const energy = probe_energy_.data();
  const double mean = total(probes, [=](Index i) { return energy[i]; }) / static_cast<double>(probes);
  double half_variance = cross_ + total(probes, [=](Index i) { return (energy[i] - mean) * (energy[i] - mean); }) /
                                      static_cast<double>(2 * probes - 2);
  // A hash table, in which the identity zero marks a free place.
  std::vector<std::pair<double, double>> alike(std::bit_ceil(2 * locals_.size() + 1));
  for (const auto& [identity, local] : locals_) {
    std::size_t place = Random(std::bit_cast<std::uint64_t>(identity)).bits() & (alike.size() - 1);
    while (alike[place].first != 0 && alike[place].first != identity) place = (place + 1) & (alike.size() - 1);
    alike[place] = {identity, alike[place].second + local};
  }
  for (const auto& [identity, local] : alike) half_variance += local * local;
  const double terms = variance_ * variance_ / (half_variance * (weighted_factor_ / variance_));
  return {variance_, terms > 1 && terms < infinity ? terms : 1};
}

}  // namespace numerics
}  // namespace radiance
