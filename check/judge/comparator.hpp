// Compares outputs with a reference's expectations as they arrive.
#pragma once

#include <atomic>

#include "faults.hpp"
#include "radiance/reference/frame.hpp"
#include "radiance/reference/screen.hpp"

namespace radiance {

/// The relative errors along the reference, of rows that may share theirs.
struct GainGroup {
  double weighted_sum = 0;
  double weight = 0;
  double rows = 0;
};

struct Comparison {
  Screen screen;
  Stragglers stragglers;
  std::vector<GainGroup> gains;
  double gain_bias = 0;
  Index fine_values = 0;    ///< Non-zero f32 values that should need more bits than bf16 has,
  Index coarse_values = 0;  ///< and how many of them do not.
  Index covered = 0;
  std::uint64_t checksum = 0;  ///< Of the covered positions.
  Index computed = 0;          ///< Elements that are neither copied nor free.
  bool copies_tell = false;    ///< Whether some copied element is not zero.
  Basis basis = Basis::exact;
  double noise_used = 0;                       ///< The largest error of a row or group, as a share of its limit.
  bool is_rough = false;                       ///< Whether some figures are from a first pass in f32,
  bool left_f32_range = false;                 ///< and whether f32 was too small for it.
  std::map<std::string, Faults> faults;        ///< By kind.
  std::map<std::string, std::string> reports;  ///< What the reference's own tests found, by kind.
};

/// The outputs and states that the call has.
std::vector<Operand> outputs_of(const Call& call);

class Comparator final : public Sink {
 public:
  /// Stops once more than `most_wrong` elements are wrong.
  Comparator(const Call& call, Rounding rounding, Index most_wrong);

  void expect(const Region& region, const Balls& values) override;
  void expect_bits(const Region& region, const Tile& source) override;
  double expect_noisy(const Region& region, const NoisyTile& tile) override;
  void expect_noisy_total(const Region& region, Noise noise, double squared_error) override;
  void settle(const Region& region, const Screen& found, Settled how) override;
  void report(Operand output, const std::string& kind, const std::string& summary) override;
  std::unique_ptr<Sink> fork() override;
  void join(Sink& forked) override;
  void begin_task(double share) override { task_ = share; }
  bool satisfied() const override { return *wrong_ > most_wrong_; }

  /// Positions `span` of an output's axis must hold the bits of `source`, which has the output's shape.
  void compare_span(const std::string& kind, Operand operand, Index axis, Span span, const Tensor& source);
  void skip_span(Operand operand, Index axis, Span span);

  Index wrong() const { return *wrong_; }
  /// Of a wrong element, if there is one.
  std::optional<Focus> worst_place() const;
  /// Whether each element of the output was given once.
  bool covers(Operand operand) const;
  bool has_noise() const;
  bool left_f32_range() const;
  bool is_statistical_close_call() const;
  const Comparison& operator[](Operand operand) const { return outputs_[operand.id]; }

 private:
  Narrow rounding(const Region& region) const;
  Tile open(const Region& region, Index rows, Index columns);
  void compare_bits(const std::string& kind, const Region& region, const Tile& source);
  void locate(const Region& region, const Tile& tile, const Balls& observed, const Balls& values);
  void judge_noise(const Region& region, const char* what, Noise noise, double squared_error, const Balls* values);
  Faults& faults_of(const std::string& kind, const Region& region);
  /// Whether the element is the worst so far. Then it is recorded, for the caller to describe.
  bool is_worst(Faults& faults, const Region& region, Index row, Index column, Basis basis, double severity) const;

  const Call& call_;
  Rounding rounding_;
  Index most_wrong_;
  double task_ = 0.5;
  std::shared_ptr<std::atomic<Index>> wrong_;
  std::vector<Comparison> outputs_;
};

}  // namespace radiance
