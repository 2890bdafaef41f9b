// No kernel runs here: a part of the recorded outputs has to be the answer to a part of the inputs. So a cut counts
// only if the reference gives the same values on the part as it did on the whole, which no cut through a sum can do.
#include "shrink_call.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "cut_graph.hpp"
#include "radiance/check/recorded.hpp"
#include "radiance/core/cut.hpp"
#include "radiance/core/error.hpp"
#include "radiance/core/usage.hpp"
#include "radiance/reference/evaluate.hpp"

namespace radiance::cli {
namespace {

constexpr Index small_enough = 100'000;
// Over two chunks, so that something is still carried from one to the next.
constexpr Index few_tokens = 160;
// From here on, the reference of the whole call would take most of the time.
constexpr Index many_tokens = 1024;
constexpr Index few_channels = 128;

Index bytes_of(const Capture& capture) {
  Index bytes = 0;
  for (const Tensors* tensors : {&capture.inputs, &capture.outputs}) {
    for (const auto& [name, tensor] : *tensors) bytes += tensor.bytes();
  }
  return bytes;
}

// Split at a power of two, which keeps tiles and chunks whole.
std::array<Span, 2> halves(Index size) {
  const auto middle = static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(size - 1)));
  return {{{0, middle}, {middle, size - middle}}};
}

// For a starting state that was rounded to f32.
constexpr double slack = 1e-5;

bool same_values(const Tensor& left, const Tensor& right) {
  if (same_bits(left, right)) return true;
  const std::vector<double> first = left.values();
  double typical = 0;
  for (const double value : first)
    typical += std::isfinite(value) ? std::abs(value) / static_cast<double>(first.size()) : 0;
  return std::ranges::equal(first, right.values(), [&](double a, double b) {
    return a == b || (std::isnan(a) && std::isnan(b)) || std::abs(a - b) <= slack * (std::abs(a) + typical);
  });
}

bool is_part_of(const Tensors& part, const Tensors& tensors) {
  return std::ranges::all_of(part,
                             [&](const auto& entry) { return same_values(entry.second, tensors.at(entry.first)); });
}

// Rounds the reference's values into a dense tensor, where the call writes the operand and the op specifies them.
void take_reference(const Call& call, Operand operand, const Tensor& reference, const Tensor& tensor) {
  const Usage usage = writes_of(call, operand);
  const std::vector<double> values = reference.values();
  for (Index i = 0, width = tensor.element_bytes(); i < std::ssize(values); ++i) {
    if (usage.of(i) == Use::used && !std::isnan(values[i]))
      store_bits(tensor.data + i * width, width, encode(tensor.format, values[i]));
  }
}

bool unless_refused(const std::function<bool()>& attempt) try { return attempt(); } catch (const InputError&) {
  // The op does not take these sizes.
  return false;
} catch (const Decline&) {
  // The sequence cannot go on from this cut.
  return false;
}

class Shrinker {
 public:
  Shrinker(const Call& call, Verdict verdict, JudgeOptions options)
      : op_(call.op()),
        options_(std::move(options)),
        recipe_(parse_recipe(op_, verdict.recipe)),
        goal_(verdict.is_wrong() ? signature(verdict.findings.front()) : ""),
        call_(call),
        verdict_(std::move(verdict)) {
    for (const Finding& finding : verdict_.findings) known_.insert(signature(finding));
  }

  ShrunkCall run() {
    if (call_.capture().graph) return run_on_graph();
    while (is_large() && unless_refused([&] { return cut_across_long_sequence(); })) {
    }
    // Innocent sequences go even from a small call, since they only distract.
    while ((!goal_.empty() || is_large()) && cut_sequences()) {
    }
    if (is_large() && call_.batch().tokens) attempt(part({0, sequence_count()}));
    while (is_large() && (cut_tokens(few_tokens) || cut_an_axis() || cut_tokens(1) || cut_sequences())) {
    }
    return {call_, verdict_, description()};
  }

 private:
  bool is_large() const { return bytes_of(call_.capture()) > small_enough; }
  Index sequence_count() const { return std::ssize(call_.batch().sequences); }

  std::optional<Place> worst() const {
    const Finding* finding = find_signature(verdict_, goal_);
    if (finding == nullptr || !finding->worst) return std::nullopt;
    return Place{op_.find_operand(finding->operand).value(), finding->worst->index};
  }

  const Tensors& reference() {
    if (reference_.empty()) reference_ = evaluate(call_, recipe_).mid;
    return reference_;
  }

  bool keeps(const Cut& cut, const Place& place) const {
    const std::vector<Axis>& axes = call_.form(place.operand).axes;
    for (std::size_t i = 0; i < axes.size(); ++i) {
      if (cut.kept.contains(axes[i].id) && !std::ranges::binary_search(cut.kept.at(axes[i].id), place.index[i]))
        return false;
    }
    return true;
  }

  // Short ones first: a whole head says more than a sliver of every head.
  std::vector<Axis> free_axes() const {
    std::vector<Axis> axes;
    for (int id = 0; id < std::ssize(op_.axes); ++id) {
      const AxisSpec& axis = op_.axes[id];
      if (axis.is_free() && call_.sizes()[{id}] > std::max<Index>(axis.min, 1)) axes.push_back({id});
    }
    std::ranges::stable_sort(axes, {}, [&](Axis axis) { return call_.sizes()[axis]; });
    return axes;
  }

  // One head, or a few channels, around the worst element.
  Span window_of(Axis axis) const {
    const std::optional<Place> place = worst();
    Span window{0, call_.sizes()[axis]};
    const bool is_channels =
        window.count >= few_channels || std::ranges::any_of(call_.capture().outputs, [&](const auto& output) {
          return call_.form(op_.find_operand(output.first).value()).find(axis) == output.second.rank() - 1;
        });
    while (window.count > (is_channels ? few_channels : 1)) {
      const auto [early, late] = halves(window.count);
      const bool is_early = !place || keeps(cut_axis(call_, axis, {window.begin, early.count}), *place);
      window = is_early ? Span{window.begin, early.count} : Span{window.begin + late.begin, late.count};
    }
    return window;
  }

  // Goes straight to the head that matters, with no reference of the whole. The first tokens show whether the op keeps
  // that axis apart, and a failure must keep its worst element, with the value that is expected of it.
  bool cut_across_long_sequence() {
    const std::vector<Sequence>& sequences = call_.batch().sequences;
    const auto longest =
        std::ranges::max_element(sequences, {}, [](const Sequence& s) { return s.live() ? s.tokens.count : 0; });
    if (longest == sequences.end() || !longest->live() || longest->tokens.count < many_tokens) return false;
    const Finding* const fault = find_signature(verdict_, goal_);
    if (fault != nullptr && !fault->worst) return false;
    const Call probe(op_, apply(call_, cut_batch(call_, {{longest - sequences.begin(), 1}, {0, few_tokens}, true})));
    const Tensors probed = evaluate(probe, recipe_).mid;
    const auto cuts = [&](Axis axis) {
      const Span window = window_of(axis);
      if (window.count == call_.sizes()[axis]) return false;
      const Cut trial = cut_axis(probe, axis, window);
      if (!is_part_of(apply(probe, trial, probed), evaluate(Call(op_, apply(probe, trial)), recipe_).mid)) return false;
      const Cut cut = cut_axis(call_, axis, window);
      const Call smaller(op_, apply(call_, cut));
      Verdict verdict = judge(smaller, options_);
      if (!meets_goal(verdict)) return false;
      if (fault != nullptr) {
        const std::optional<Element>& now = find_signature(verdict, goal_)->worst;
        const Element& before = *fault->worst;
        if (!now || now->bits != before.bits ||
            !(std::abs(now->expected - before.expected) <= slack * std::abs(before.expected)))
          return false;
      }
      note_origins(cut);
      call_ = smaller;
      verdict_ = std::move(verdict);
      return true;
    };
    return std::ranges::any_of(free_axes(), [&](Axis axis) { return unless_refused([&] { return cuts(axis); }); });
  }

  // Keeps the worst element if that lies where the kernel was not to write.
  Cut part(Span sequences, Span tokens = all) const {
    std::optional<Place> stray = worst();
    if (stray && find_signature(verdict_, goal_)->kind != writes_of(call_, stray->operand).finding) stray.reset();
    return cut_batch(call_, {sequences, tokens, true, stray});
  }

  bool cut_sequences() {
    return sequence_count() > 1 &&
           std::ranges::any_of(halves(sequence_count()), [&](Span half) { return attempt(part(half)); });
  }

  bool cut_an_axis() {
    return std::ranges::any_of(free_axes(), [&](Axis axis) {
      return std::ranges::any_of(halves(call_.sizes()[axis]),
                                 [&](Span half) { return attempt(cut_axis(call_, axis, half)); });
    });
  }

  ShrunkCall run_on_graph() {
    // By the size that some axes have now: the name of one of them, and where they began in the recording.
    std::map<Index, std::pair<std::string, Index>> origins;
    const auto cuts = [&](const std::string& axis, Index size, Span half) {
      // Axes that came to have one size would be cut as one from then on.
      if (origins.contains(half.count)) return false;
      const Call smaller = recorded_call(cut_extent(call_.capture(), size, half));
      Tensors values = evaluate(smaller, recipe_).mid;
      if (!is_part_of(cut_extent(reference(), size, half), values)) return false;
      Verdict verdict = judge(smaller, options_);
      if (!meets_goal(verdict)) return false;
      const auto [name, begin] = origins.emplace(size, std::pair(axis, 0)).first->second;
      origins.erase(size);
      origins[half.count] = {name, begin + half.begin};
      std::tie(call_, verdict_, reference_) = std::tuple(smaller, std::move(verdict), std::move(values));
      return true;
    };
    const auto cuts_some_axis = [&] {
      for (const auto& [name, output] : Tensors(call_.capture().outputs)) {
        for (Index axis = 0; axis < output.rank(); ++axis) {
          const Index size = output.shape[axis];
          const std::string title = fmt::format("axis {} of {}", axis, name);
          const auto cuts_to = [&](Span half) { return unless_refused([&] { return cuts(title, size, half); }); };
          if (size > 1 && std::ranges::any_of(halves(size), cuts_to)) return true;
        }
      }
      return false;
    };
    while (is_large() && cuts_some_axis()) {
    }
    std::vector<std::string> parts;
    parts.reserve(origins.size());
    for (const auto& [size, origin] : origins)
      parts.push_back(fmt::format("{} {}-{}", origin.first, origin.second, origin.second + size - 1));
    return {call_, verdict_, join(parts, "; ")};
  }

  bool cut_tokens(Index fewest) {
    if (sequence_count() != 1 || call_.batch().sequences[0].tokens.count <= fewest) return false;
    const auto [early, late] = halves(call_.batch().sequences[0].tokens.count);
    const Cut head = part({0, 1}, early);
    const std::vector<Carry> carries = call_.batch().sequences[0].live() ? carries_of(op_) : std::vector<Carry>();
    if (attempt(head, carries)) return true;
    // The kernel's own rounding in the early tokens is no part of the late call's allowance. So that it is not mistaken
    // for the fault, the late half must hold the worst element.
    const std::optional<Place> place = worst();
    const std::optional<Index> tokens = place ? call_.form(place->operand).find(*call_.batch().tokens) : std::nullopt;
    if (tokens && place->index[*tokens] < late.begin) return false;
    std::vector<Carry> innocent = carries;
    std::erase_if(innocent, [&](const Carry& carry) { return goal_.ends_with(" " + op_[carry.after].name); });
    return attempt(part({0, 1}, late), innocent, carries.empty() ? nullptr : &head);
  }

  // Starts `capture` from the state that the reference reaches at the end of `head`.
  void resume_after(const Cut& head, Capture& capture, std::set<std::string>& computed) const {
    const Call early(op_, apply(call_, head));
    Tensors reached = evaluate(early, recipe_).mid;
    for (const auto& [before, after] : carries_of(op_)) {
      Tensor& values = reached.at(op_[after].name);
      if (before.id == after.id) {
        take_reference(early, after, values, *early.input(before));
        values = *early.input(before);
      } else {
        values = Tensor::from_values(Format::f32, values.shape, values.values());
      }
      computed.insert("inputs/" + op_[before].name);
    }
    resume(early, reached, capture);
  }

  // `replaced` are the outputs that take the reference's values, since the recording has none for this cut.
  bool attempt(const Cut& cut, const std::vector<Carry>& replaced = {}, const Cut* head = nullptr) {
    return unless_refused([&] { return take_if_sound(cut, replaced, head); });
  }

  bool take_if_sound(const Cut& cut, const std::vector<Carry>& replaced, const Cut* head) {
    Capture capture = apply(call_, cut);
    std::set<std::string> computed = computed_;
    if (head != nullptr) resume_after(*head, capture, computed);
    const Call smaller(op_, std::move(capture));
    if (head == nullptr && bytes_of(smaller.capture()) >= bytes_of(call_.capture())) return false;
    Tensors values = evaluate(smaller, recipe_).mid;
    Tensors whole = apply(call_, cut, reference());
    for (const Carry& carry : replaced) {
      const std::string& name = op_[carry.after].name;
      take_reference(smaller, carry.after, values.at(name), *smaller.output(carry.after));
      computed.insert("outputs/" + name);
      whole.erase(name);
    }
    if (!is_part_of(whole, values)) return false;
    Verdict verdict = judge(smaller, options_);
    if (!meets_goal(verdict)) return false;
    note_origins(cut);
    call_ = smaller;
    verdict_ = std::move(verdict);
    reference_ = std::move(values);
    computed_ = std::move(computed);
    return true;
  }

  bool meets_goal(const Verdict& verdict) const {
    if (goal_.empty()) return verdict.status == Status::pass;
    return find_signature(verdict, goal_) != nullptr &&
           std::ranges::all_of(verdict.findings,
                               [&](const Finding& found) { return known_.contains(signature(found)); });
  }

  void note_origins(const Cut& cut) {
    for (auto [axis, positions] : cut.kept) {
      if (std::ssize(positions) == call_.sizes()[{axis}]) continue;
      if (origins_.contains(axis)) {
        for (Index& position : positions) position = origins_.at(axis)[position];
      }
      origins_[axis] = std::move(positions);
    }
  }

  std::string description() const {
    std::vector<std::string> parts;
    for (const auto& [axis, positions] : origins_) {
      std::vector<std::string> runs;
      for (const Span run : runs_of(positions)) {
        runs.push_back(run.count == 1 ? std::to_string(run.begin) : fmt::format("{}-{}", run.begin, run.end() - 1));
      }
      parts.push_back(fmt::format("{} {}", op_.axes[axis].name, runs.empty() ? "none" : join(runs, ",")));
    }
    if (!computed_.empty())
      parts.push_back(join({computed_.begin(), computed_.end()}, " and ") + " from the reference");
    return join(parts, "; ");
  }

  const Op& op_;
  JudgeOptions options_;
  Recipe recipe_;
  std::string goal_;  ///< The signature to keep. Empty for a pass.
  std::set<std::string> known_;
  Call call_;
  Verdict verdict_;
  Tensors reference_;  ///< Empty until it is needed.
  Kept origins_;       ///< Where each position lay in the recording.
  std::set<std::string> computed_;
};

}  // namespace

std::string signature(const Finding& finding) { return finding.kind + " in " + finding.operand; }

const Finding* find_signature(const Verdict& verdict, std::string_view wanted) {
  const auto found = std::ranges::find(verdict.findings, wanted, signature);
  return found == verdict.findings.end() ? nullptr : &*found;
}

ShrunkCall shrink_call(const Call& call, const Verdict& verdict, JudgeOptions options) {
  options.explain = false;
  options.profile = recorded_profile(call.capture().meta);
  return Shrinker(call, verdict, std::move(options)).run();
}

}  // namespace radiance::cli
