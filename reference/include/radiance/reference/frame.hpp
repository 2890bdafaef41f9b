#pragma once

#include "radiance/core/call.hpp"
#include "radiance/core/recipe.hpp"
#include "radiance/reference/enclosures.hpp"
#include "radiance/reference/envelope.hpp"
#include "radiance/reference/leeway.hpp"
#include "radiance/reference/screen.hpp"
#include "radiance/reference/sums.hpp"

namespace radiance {

/// How a first pass accepted a region.
struct Settled {
  bool is_statistical = false;  ///< Else its bounds are proven.
  bool is_rough = false;        ///< Else its figures are those that its balls would give.
};

/// A small part of a call. A graph takes the rows around the element, and any other reference one of its tasks.
struct Focus {
  double share;  ///< Of the tasks, that come before that one.
  Operand operand;
  Shape index;
};

struct Gain {
  double factor;
  double doubt;  ///< Relative.
};

/// Each sum leaves out its last tile of so many terms, whole or not.
struct LostTerms {
  static constexpr Index first = 0;           ///< Its first term instead.
  static constexpr Index only_in_count = -1;  ///< None, but a mean divides by one too few.

  Index tile;
};

/// How a failing call is judged again, to find the cause.
struct Variation {
  std::optional<Focus> focus;
  std::map<int, Gain> gains;      ///< By operand id. They need Effort::exact.
  std::optional<LostTerms> lost;  ///< Only a graph knows its sums.
  bool is_hasty = false;  ///< Whether a first look may reject. That can cost an explanation, so no verdict rests on it.
  /// What a reference keeps for later attempts on the same call, under keys of its own.
  std::map<std::string, std::shared_ptr<const void>>* memory = nullptr;
};
inline const Variation as_given;

/// Takes what a reference expects of the outputs, a tile at a time, while the tile is in cache.
class Sink {
 public:
  virtual ~Sink() = default;

  virtual void expect(const Region& region, const Balls& values) = 0;
  /// A copy, bit for bit if `source` has the region's format, and else rounded to it.
  virtual void expect_bits(const Region& region, const Tile& source) = 0;
  /// Judges each row, and the tile as a whole. Returns its squared error.
  virtual double expect_noisy(const Region& region, const NoisyTile& tile) = 0;
  /// Judges several tiles together, such as all chunks of one head, given the sum of their squared errors.
  virtual void expect_noisy_total(const Region& region, Noise noise, double squared_error) = 0;
  /// Every output of the region is accepted. Only a reference under Effort::screen says so.
  virtual void settle(const Region& region, const Screen& found, Settled how);
  /// A statistical test of the reference's own, over a whole output, has failed. That fails the recipe.
  virtual void report(Operand /*output*/, const std::string& /*kind*/, const std::string& /*summary*/) {}

  /// A sink for one thread. They are joined in the order made, so results do not depend on the thread count.
  virtual std::unique_ptr<Sink> fork() = 0;
  virtual void join(Sink& forked) = 0;
  /// What follows is of the task that Focus::share would name by this.
  virtual void begin_task(double /*share*/) {}
  /// Whether more tiles could no longer change the outcome.
  virtual bool satisfied() const { return false; }
};

/// What a reference function sees: the call, the recipe, and where its expectations go.
class Frame {
 public:
  /// While it lives, this thread has the leeway of the recipe.
  Frame(const Call& call, const Recipe& recipe, Sink& sink, Effort effort = Effort::exact,
        const Variation& variation = as_given);
  Frame(const Frame&) = delete;
  ~Frame() { leeway() = outer_leeway_; }

  const Variation& variation() const { return variation_; }
  /// For a reference that has seen to a part of the variation itself.
  Frame with(const Variation& rest) const { return {call_, recipe_, sink_, effort_, rest}; }

  const Call& call() const { return call_; }
  Index operator[](Axis axis) const { return call_.sizes()[axis]; }
  const std::vector<Sequence>& sequences() const { return call_.batch().sequences; }
  bool has(Operand operand) const { return call_.input(operand) != nullptr; }
  const Tensor& input(Operand operand) const { return *call_.input(operand); }
  Format format(Operand operand) const;
  const std::string& word(Param param) const;
  double real(Param param) const;
  Index null_slot() const;
  bool uses(std::string_view step) const { return recipe_.has(step); }
  Effort effort() const { return effort_; }
  /// Whether the verdict is settled, so that a long task may stop.
  bool satisfied() const { return sink_.satisfied(); }

  /// Of a state, what it held before the call.
  Tile memory(const Region& region) const;
  Balls load(const Region& region) const;
  /// A hint that the regions will be loaded, or judged, after the next few matrix products.
  void need_soon(std::initializer_list<Region> regions) const;
  /// The kernel's own output, for a reference that restarts from it.
  Balls observed(const Region& region) const;
  /// How the recipe narrows an intermediate value, and how it rounds an output.
  Narrow narrowing(Format format) const;
  Narrow rounding(Operand output) const { return {format(output), recipe_.rounding(), call_.op()[output].saturates}; }
  template <class Values>
  Values narrow(const Values& values, Format format) const {
    return radiance::narrow(values, narrowing(format));
  }
  /// Narrows only if the recipe has the step.
  template <class Values>
  Values narrow_if(std::string_view step, const Values& values, Format format) const {
    return uses(step) && format != Format::f32 ? narrow(values, format) : values;
  }

  void expect(const Region& region, const Balls& values);
  double expect_noisy(const Region& region, const NoisyTile& tile);
  void expect_noisy_total(const Region& region, Noise noise, double squared_error) {
    sink_.expect_noisy_total(region, noise, squared_error);
  }
  void settle(const Region& region, const Screen& found, Settled how) { expecting().settle(region, found, how); }
  void report(Operand output, const std::string& kind, const std::string& summary) {
    sink_.report(output, kind, summary);
  }
  /// The output region holds the input region, converted if their formats differ.
  void expect_copy(const Region& output, const Region& input);
  void expect_zeros(const Region& output);

  /// What `attempt` expects does not count if it throws.
  void all_or_nothing(const std::function<void(Frame&)>& attempt);

  static Index threads();
  /// Runs independent tasks on all cores. Under a focus it stops after the first one from there that expects anything.
  void parallel(Index tasks, const std::function<void(Frame&, Index)>& task);
  /// The same for a few long tasks, which may change threads between steps. `step` returns whether its task has more.
  void parallel_in_steps(Index tasks, const std::function<bool(Frame&, Index)>& step);

 private:
  Sink& expecting() {
    has_expected_ = true;
    return sink_;
  }
  void run_in_focus(Index tasks, const std::function<bool(Frame&, Index)>& step);

  const Call& call_;
  const Recipe& recipe_;
  Sink& sink_;
  Effort effort_;
  const Variation& variation_;
  Leeway outer_leeway_;
  bool has_expected_ = false;
};

/// The piece `index` of an axis of `total` positions that is cut every `size`.
inline Span piece(Index index, Index size, Index total) { return {index * size, std::min(size, total - index * size)}; }
inline Span piece_of(Span whole, Index index, Index size) {
  return {whole.begin + index * size, piece(index, size, whole.count).count};
}

}  // namespace radiance
