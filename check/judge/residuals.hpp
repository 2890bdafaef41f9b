// The errors of a part of a call, element by element, and what they point to.
#pragma once

#include "radiance/reference/frame.hpp"

namespace radiance {

/// Least squares: errors = value * direction.
struct Slope {
  double value = 0;
  double doubt = 0;  ///< Five deviations.

  bool is_clear() const { return std::abs(value) > 3 * doubt; }
};

class Residuals final : public Sink {
 public:
  Residuals(const Call& call, const Recipe& recipe, const std::optional<Focus>& focus);
  explicit Residuals(const Call& call) : call_(call) {}

  /// By operand id, the factor by which an output differs from the reference, where that is clearly not one.
  std::map<int, Gain> gains() const;
  /// How far the outputs lie toward the reference of `other`, which is the same part under another parameter.
  Slope toward(const Residuals& other) const;
  /// A term that a matrix product loses moves every row of the result along one line, and rounding does not.
  bool rows_err_alike() const { return alike_pairs_ >= 3 && 2 * alike_squares_ > squares_; }

  void expect(const Region& region, const Balls& values) override;
  void expect_bits(const Region& /*region*/, const Tile& /*source*/) override {}
  double expect_noisy(const Region& region, const NoisyTile& tile) override;
  void expect_noisy_total(const Region& /*region*/, Noise /*noise*/, double /*squared_error*/) override {}
  std::unique_ptr<Sink> fork() override { return std::make_unique<Residuals>(call_); }
  void join(Sink& forked) override;

 private:
  struct Output {
    std::vector<double> errors;
    std::vector<double> right;
  };

  const Call& call_;
  std::map<int, Output> outputs_;
  double squares_ = 0;  ///< Of the errors of long sums, in rows that follow another.
  double alike_squares_ = 0;
  Index alike_pairs_ = 0;
};

}  // namespace radiance
