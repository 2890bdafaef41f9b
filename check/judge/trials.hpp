// Judges one call many times over, at little more than the cost of judging it once.
#pragma once

#include "comparator.hpp"
#include "radiance/check/judge.hpp"

namespace radiance {

struct Fit {
  Recipe recipe;
  std::unique_ptr<Comparator> comparator;
  std::vector<Finding> whole_tensor;  ///< What the tests over whole tensors found, where every element passed.

  bool holds() const { return comparator->wrong() == 0 && whole_tensor.empty(); }
  /// Outputs that match the truncated values are no other recipe's, however loosely it bounds them.
  bool is_truncated() const { return !whole_tensor.empty() && whole_tensor.front().kind == "truncation"; }
};

/// Where one recipe fails, most others fail too. So each failure is remembered, and that part of the call is tried
/// first.
class Trials {
 public:
  Trials(const Call& call, const JudgeOptions& options);
  /// Of the same operands under other parameters.
  Trials(const Call& call, const Trials& earlier) : Trials(call, earlier.options_) {
    has_noise_ = earlier.has_noise_;
    is_hasty_ = earlier.is_hasty_;
    suspects_ = earlier.suspects_;
  }

  const Call& call() const { return call_; }
  const JudgeOptions& options() const { return options_; }
  /// Whether a recipe that failed was judged by a noise envelope.
  bool has_noise() const { return has_noise_; }

  /// For what is tried only to explain a verdict that stands.
  void hurry() { is_hasty_ = true; }

  /// False if the recipe fails where an earlier one did.
  bool may_fit(const Recipe& recipe, Variation variation = {}) const;
  /// False if its bounds are too wide to show anything there.
  bool may_tell(const Recipe& recipe) const;
  /// Stops once more than `most_wrong` elements are wrong.
  Fit until_wrong(const Recipe& recipe, const Variation& variation = {}, Index most_wrong = 0);
  /// So many are worth going on for, since a local fault then needs no second pass.
  Index few_wrong() const;
  /// `may_fit`, then `until_wrong`. Nothing unless the recipe holds.
  std::optional<Fit> fitting(const Recipe& recipe, const Variation& variation = {});
  /// Finds every wrong element.
  Fit in_full(const Recipe& recipe);

  /// Parts that stand for the call, the same on every run: three of a large call, and all of a small one.
  std::vector<std::optional<Focus>> samples() const;
  /// How many elements of the samples are wrong, or some number above `most`.
  Index wrong_in_samples(const Recipe& recipe, Index most) const;
  bool samples_fit(const Recipe& recipe, Variation variation) const;

 private:
  std::unique_ptr<Comparator> attempt(const Recipe& recipe, const Variation& variation, Index most_wrong) const;
  Fit fit(const Recipe& recipe, const Variation& variation, Index most_wrong) const;
  Focus sample(double share) const;
  void remember(const Fit& failed);

  const Call& call_;
  const JudgeOptions& options_;
  Index elements_ = 0;
  bool has_large_input_ = false;
  bool has_noise_ = false;
  bool is_hasty_ = false;
  mutable std::map<std::string, std::shared_ptr<const void>> memory_;
  std::vector<Focus> suspects_;  ///< The latest first.
};

}  // namespace radiance
