// The variances that blocks carry take errors to be independent, so they can only accept. Whatever they cast doubt on
// is evaluated again by probes, which share errors as a kernel does: a rounded maximum or denominator, equal values.
// Only what the probes cannot explain either is a fault.
#include "statistics.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "memo.hpp"
#include "pruning.hpp"

namespace radiance {
namespace {

constexpr int probe_count = 32;
// By Student's t, 42 deviations as 8 probes estimate them, and 9 as 32 do, are as rare as 6.4 known ones. The first
// round only spares a gross fault the second, so it also allows twice the carried deviation.
struct Round {
  int probes;
  double deviations;
  double carried;
};
constexpr std::array<Round, 2> probe_rounds{{{8, 42, 4}, {probe_count, 9, 1}}};
// Likewise, 6 are passed with probability 1e-6.
constexpr double gain_deviations = 6;
// With fewer, a gain goes to the probes. Independent errors have less variance than is carried, so that is rare.
constexpr double unsuspicious_gain_deviations = 4;
constexpr double u = 0x1p-24;

// Of the errors of `count` elements, in deviations.
double noise_share(const Errors& errors, double terms) {
  return errors.count == 0 ? 0 : std::sqrt(errors.squares / errors.count) / Noise{1, terms}.limit();
}

Errors total_of(const std::vector<Errors>& rows) {
  Errors total;
  for (const Errors& row : rows) total += row;
  return total;
}

Index row_length(const Box& box) {
  return box.rank > 0 && box.count[box.rank - 1] >= 8 ? box.count[box.rank - 1] : box.size();
}

// The gains that are no evidence, however many elements show them.
class GainLimit {
 public:
  // An approximate function errs one way by up to 16 u. A matrix unit truncates each of n additions by 0.75 u of its
  // accumulator, which averages half of the sum, and TF32 truncates its operands.
  GainLimit(const Graph& graph, const Output& output) : least_(ulp(output.rounding().format, 1) / 16) {
    std::map<int, double, std::greater<>> drifts{{output.node(), 0}};
    for (const auto& [id, later] : drifts) {
      const Node& node = graph[id];
      const double terms = node.kind == Kind::product ? static_cast<double>(graph[node.arguments[0]].shape.back()) : 0;
      const double lost = node.kind == Kind::may_round ? 2 * node.number : 0;
      const double drift = later + lost + (is_view(node.kind) ? 0 : 16 * u + 0.375 * terms * u);
      for (const int argument : node.arguments) drifts[argument] = std::max(drifts[argument], drift);
      drift_ = std::max(drift_, drift);
      if (node.kind == Kind::may_round) least_ = std::max(least_, ulp(node.format, 1) / 16);
    }
  }

  /// Truncating an output is a gain of 0.36 ULPs of 1. A sixth of that is not looked for, which spares most right
  /// kernels the probes.
  double operator()(double spread) const { return drift_ + std::max(least_, spread); }

 private:
  double least_;
  double drift_ = 0;
};

// A part of an output, with its errors as a kernel made them and as the probes do.
class SecondOpinion {
 public:
  SecondOpinion(Frame& frame, const Graph& graph, const Output& output, const Box& box, Arithmetic arithmetic,
                const Memo& memo)
      : output_(output), length_(row_length(box)), observed_(output.observed(box)), plausible_(box.size()) {
    const auto pruned = without_missing_parts(frame, graph, {output.node(), box}, arithmetic);
    const auto evaluate = [&](Frame& own, std::optional<int> probe) {
      const bool is_rough = probe && output.rounding().format != Format::f32;
      const auto whole = [&](bool fuses) {
        return Evaluator(own, pruned ? pruned->first : graph, {{pruned ? pruned->second : output.node(), box}},
                         {arithmetic, is_rough, probe, fuses})
            .whole(own);
      };
      try {
        return whole(is_rough);
      } catch (const UnfitForFirstPass&) {
        return whole(false);
      }
    };
    const Block exact = memo.get(memo.key("exact", output, box), [&] { return evaluate(frame, std::nullopt); });
    expected_ = Block::allocate(box);
    copy(exact, expected_);
    rows_ = errors(observed_, output.rounding(), HUGE_VAL);
    is_proof_ = has_wrong_elements();
    for (const Round round : probe_rounds) {
      if (has_wrong_elements()) return;
      const Index first = std::ssize(probes_);
      const std::vector<Block> more = memo.get(memo.key(std::to_string(first), output, box), [&] {
        std::vector<Block> made(round.probes - first);
        frame.parallel(std::ssize(made),
                       [&](Frame& own, Index i) { made[i] = evaluate(own, static_cast<int>(first + i)); });
        return made;
      });
      probes_.insert(probes_.end(), more.begin(), more.end());
      for (Index i = 0; i < box.size(); ++i) {
        double squares = 0;
        for (const Block& probe : probes_)
          squares += std::pow(round.deviations / plausible_deviations * (probe.mid[i] - exact.mid[i]), 2);
        const double carried = round.carried * exact.variance[i];
        expected_.variance[i] = std::isnan(squares) ? carried : std::max(carried, squares / round.probes);
      }
      rows_ = errors(observed_, output.rounding());
    }
  }

  bool has_wrong_elements() const { return total_of(rows_).outside > 0; }
  bool is_proof() const { return is_proof_; }

  // A sum of n like squares has a relative variance of 2 / n. The probes' sums give n, of which half is counted.
  std::string noise() {
    std::vector<std::vector<Errors>> theirs;
    for (const Block& probe : probes_) theirs.push_back(with_total(errors(probe, {Format::f32})));
    const std::vector<Errors> ours = with_total(rows_);
    for (std::size_t row = 0; row < ours.size(); ++row) {
      double mean = 0;
      double variance = 0;
      for (const std::vector<Errors>& probe : theirs) mean += probe[row].squares / probe_count;
      for (const std::vector<Errors>& probe : theirs) variance += std::pow(probe[row].squares - mean, 2) / probe_count;
      const double terms = variance > 0 ? std::max(std::min(mean * mean / variance, ours[row].count), 1.0) : 1;
      if (noise_share(ours[row], terms) <= 1) continue;
      return fmt::format(
          "{} elements from {} on have {:.3g} times a right kernel's rounding noise, where the limit is {:.3g}",
          ours[row].count, to_string(index_of(row + 1 < ours.size() ? static_cast<Index>(row) * length_ : 0)),
          std::sqrt(ours[row].squares / ours[row].count), Noise{1, terms}.limit());
    }
    return "";
  }

  // Outputs that lie close together round alike, so the probes' outputs are rounded too, at several phases.
  std::string gain(const GainLimit& limit_of) {
    const Errors ours = total_of(rows_);
    const Node rounding{.format = output_.rounding().format};
    double squares = 0;
    for (int probe = 0; probe < probe_count && ours.size > 0; ++probe) {
      const Block rounded = rounded_at_scale(probes_[probe], rounding, std::exp2(-1.0 * probe / probe_count));
      squares += std::pow(total_of(errors(rounded, {rounding.format})).along / ours.size, 2);
    }
    const double gain = ours.along / ours.size;
    const double limit = limit_of(std::max(gain_deviations * std::sqrt(squares / probe_count),
                                           unsuspicious_gain_deviations / std::sqrt(ours.size)));
    if (!(std::abs(gain) > limit)) return "";
    return fmt::format("the outputs are {:.2g}% too {} on average, where rounding explains {:.2g}%: a wrong scale{}",
                       100 * std::abs(gain), gain < 0 ? "small" : "large", 100 * limit,
                       gain < 0 ? ", or truncation" : "");
  }

 private:
  std::vector<Errors> errors(const Block& values, Narrow to, double deviations = plausible_deviations) {
    return errors_of(values.mid, expected_, length_, to, deviations, false, plausible_.data());
  }
  static std::vector<Errors> with_total(std::vector<Errors> rows) {
    rows.push_back(total_of(rows));
    return rows;
  }
  Shape index_of(Index offset) const {
    const Box& box = expected_.box;
    Shape index(box.rank);
    for (int axis = box.rank - 1; axis >= 0; offset /= box.count[axis--])
      index[axis] = box.begin[axis] + offset % box.count[axis];
    return index;
  }

  const Output& output_;
  Index length_;
  Block observed_;
  Block expected_;
  std::vector<Block> probes_;
  std::vector<double> plausible_;
  std::vector<Errors> rows_;
  bool is_proof_ = false;
};

struct Doubt {
  Index output = 0;
  Box box;
  double weight = 0;
};

// The row of a strip that has the most elements outside their bounds.
Box worst_row(const Box& strip, const std::vector<Errors>& rows) {
  Box box = strip;
  Index row = std::ranges::max_element(rows, {}, &Errors::outside) - rows.begin();
  for (int axis = box.rank - 2; axis >= 0 && rows.size() > 1; row /= strip.count[axis--])
    box = box.with(axis, {strip.begin[axis] + row % strip.count[axis], 1});
  return box;
}

// What the first look at one tile found.
struct Sighting {
  Index output = 0;
  Errors total;
  std::vector<Doubt> doubts;
  Doubt most_gain;
  Doubt worst_row;
};

// Many rows and many columns, since errors are shared along both.
Box grown_for_gain(const Box& strip, const Box& whole) {
  Box box = strip;
  Index room = 1 << 15;
  for (int axis = box.rank - 1; axis >= 0; --axis) {
    const Index rows = whole.size() / whole.count[axis];
    const Index count = std::min(whole.count[axis], axis + 1 == box.rank ? std::max<Index>(256, room / rows) : room);
    box = box.with(axis, {std::min(strip.begin[axis], whole.count[axis] - count), count});
    room = std::max<Index>(room / count, 1);
  }
  return box;
}

class StatisticalJudge {
 public:
  StatisticalJudge(Frame& frame, const Graph& graph, const std::vector<Output>& outputs, EvaluatorOptions options)
      : frame_(frame),
        graph_(graph),
        outputs_(outputs),
        arithmetic_(options.arithmetic),
        is_rough_(options.is_rough),
        memo_(frame, graph, arithmetic_) {
    const auto start = [&] { evaluator_.emplace(frame, graph, targets_of(outputs), options); };
    // Few values are worth keeping.
    if (outputs.size() > 1 || outputs[0].box().size() > 1 << 13) {
      start();
    } else {
      const std::string what = fmt::format("look {} {}", options.is_rough, options.fuses);
      kept_ = memo_.get(memo_.key(what, outputs[0], outputs[0].box()), [&] {
        start();
        std::vector<std::vector<Block>> strips(evaluator_->tiles());
        evaluator_->run(frame, [&](Frame&, Index tile, Index, const Block& strip) { strips[tile].push_back(strip); });
        return strips;
      });
    }
    sightings_.resize(kept_.empty() ? evaluator_->tiles() : kept_.size());
  }

  // Strips with doubtful elements are held back. They are admitted unless the probes find a fault.
  void run() {
    std::vector<Index> tiles(sightings_.size());
    std::iota(tiles.begin(), tiles.end(), 0);
    look(tiles);
    const bool admits = resolve_doubts();
    std::erase_if(tiles, [&](Index tile) { return sightings_[tile].total.outside == 0; });
    for_each_strip(tiles, [&](Frame& own, Index, Index target, const Block& strip) {
      if (strip.radius == nullptr) return;
      const auto [rows, plausible] = measure(outputs_[target], strip, admits);
      if (total_of(rows).outside == 0) return;
      // A first pass's radius may be smaller than the proven one, so it proves nothing by itself.
      Block judged = strip;
      const Block endless = Block::allocate(strip.box, true);
      if (is_rough_ && !has_proof_) std::fill_n(judged.radius = endless.mid, strip.box.size(), HUGE_VAL);
      outputs_[target].expect(own, judged, plausible.mid);
    });
    for (const auto& [operand, kind, summary] : reports_) frame_.report(operand, kind, summary);
  }

 private:
  void for_each_strip(const std::vector<Index>& tiles, const Evaluator::Take& take) const {
    if (kept_.empty()) return evaluator_->run(frame_, take, tiles);
    for (const Index tile : tiles) {
      for (const Block& strip : kept_[tile]) take(frame_, tile, 0, strip);
    }
  }

  static std::pair<std::vector<Errors>, Block> measure(const Output& output, const Block& strip, bool admits) {
    const Block plausible = Block::allocate(strip.box, true);
    return {errors_of(output.observed(strip.box).mid, strip, row_length(strip.box), output.rounding(),
                      plausible_deviations, admits, plausible.mid),
            plausible};
  }

  void look(const std::vector<Index>& tiles) {
    for_each_strip(tiles, [&](Frame& own, Index tile, Index target, const Block& strip) {
      const Output& output = outputs_[target];
      if (strip.radius == nullptr) return output.expect(own, strip, nullptr);
      const auto [rows, plausible] = measure(output, strip, false);
      const Errors total = total_of(rows);
      if (total.outside == 0) output.expect(own, strip, plausible.mid);
      double noise = noise_share(total, total.count);
      for (const Errors& row : rows) noise = std::max(noise, noise_share(row, row.count));
      Sighting& sighting = sightings_[tile];
      sighting.output = target;
      sighting.total += total;
      if (total.outside > 0 || noise > 1) sighting.doubts.push_back({target, strip.box, total.outside + noise});
      if (const double weight = std::abs(total.along); weight > sighting.most_gain.weight)
        sighting.most_gain = {target, strip.box, weight};
      if (total.outside > sighting.worst_row.weight)
        sighting.worst_row = {target, worst_row(strip.box, rows), total.outside};
    });
  }

  // Whether the doubtful elements are admitted.
  bool resolve_doubts() {
    std::vector<Doubt> doubts;
    std::map<int, Sighting> by_operand;
    double outside = 0;
    Doubt worst;
    for (const Sighting& sighting : sightings_) {
      doubts.insert(doubts.end(), sighting.doubts.begin(), sighting.doubts.end());
      outside += sighting.total.outside;
      if (sighting.worst_row.weight > worst.weight) worst = sighting.worst_row;
      Sighting& sum = by_operand[outputs_[sighting.output].operand().id];
      sum.total += sighting.total;
      if (sighting.most_gain.weight > sum.most_gain.weight) sum.most_gain = sighting.most_gain;
    }
    if (frame_.variation().is_hasty && !doubts.empty()) {
      if (outside == 0) report(outputs_[doubts[0].output], "noise", far_off);
      return false;
    }
    // One row shows a gross fault, at a small share of the cost.
    if (worst.weight >= many_outside && ask(outputs_[worst.output], worst.box).has_wrong_elements()) return false;
    std::ranges::stable_sort(doubts, std::greater(), &Doubt::weight);
    // A gain says more about a fault than the elements that it moves.
    for (const auto& [operand, sum] : by_operand) test_gain(sum);
    for (const Doubt& doubt : doubts) {
      if (!reports_.empty()) break;
      const Output& output = outputs_[doubt.output];
      SecondOpinion opinion = ask(output, doubt.box);
      if (opinion.has_wrong_elements() && outside > 0) return false;
      report(output, "noise", opinion.has_wrong_elements() ? far_off : opinion.noise());
    }
    return reports_.empty() || outside == 0;
  }

  SecondOpinion ask(const Output& output, const Box& box) {
    SecondOpinion opinion(frame_, graph_, output, box, arithmetic_, memo_);
    has_proof_ |= opinion.is_proof();
    return opinion;
  }

  void test_gain(const Sighting& sum) {
    if (sum.most_gain.weight == 0 || !reports_.empty()) return;
    const Output& output = outputs_[sum.most_gain.output];
    const GainLimit limit(graph_, output);
    if (std::abs(sum.total.along / sum.total.size) <= limit(unsuspicious_gain_deviations / std::sqrt(sum.total.size)))
      return;
    SecondOpinion opinion = ask(output, grown_for_gain(sum.most_gain.box, output.box()));
    if (!opinion.has_wrong_elements()) return report(output, "gain", opinion.gain(limit));
    if (sum.total.outside == 0) report(output, "noise", far_off);
  }

  void report(const Output& output, const char* kind, const std::string& summary) {
    if (!summary.empty()) reports_.emplace_back(output.operand(), kind, summary);
  }

  static constexpr double many_outside = 8;
  static constexpr const char* far_off = "some elements are further off than a right kernel's rounding explains";

  Frame& frame_;
  const Graph& graph_;
  const std::vector<Output>& outputs_;
  Arithmetic arithmetic_;
  bool is_rough_;
  bool has_proof_ = false;
  Memo memo_;
  std::optional<Evaluator> evaluator_;
  std::vector<std::vector<Block>> kept_;  ///< By tile.
  std::vector<Sighting> sightings_;
  std::vector<std::tuple<Operand, std::string, std::string>> reports_;
};

}  // namespace

bool needs_statistics(const Graph& graph) {
  const std::vector<bool> needed = graph.needed();
  for (int id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!needed[id] || node.is_integer) continue;
    const bool sums = node.kind == Kind::sum || node.kind == Kind::running_sum || node.kind == Kind::softmax;
    const bool narrows = (node.kind == Kind::may_round || node.kind == Kind::scatter) &&
                         (node.format != Format::f32 || node.number > 0x1p-16);
    if (narrows || node.kind == Kind::product ||
        (graph.is_traced && sums && graph[node.arguments[0]].shape.back() > 64))
      return true;
  }
  return false;
}

void expect_statistically(Frame& frame, const Graph& graph, const std::vector<Output>& outputs, Arithmetic arithmetic) {
  // What is kept must be whole.
  if (frame.satisfied()) return;
  const bool is_rough = frame.effort() == Effort::screen;
  try {
    frame.all_or_nothing([&](Frame& own) {
      StatisticalJudge(own, graph, outputs, {arithmetic, is_rough, std::nullopt, is_rough}).run();
    });
  } catch (const UnfitForFirstPass&) {
    StatisticalJudge(frame, graph, outputs, {arithmetic, is_rough}).run();
  }
}

}  // namespace radiance
