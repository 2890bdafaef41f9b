// No kernel runs here: a part of the recorded outputs has to be the answer to a part of the inputs. So a cut counts
// only if the reference gives the same values on the part as it did on the whole, which no cut through a sum can do.
#include "shrink_call.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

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

// The slack is for a starting state that was rounded to f32.
bool same_values(const Tensor& left, const Tensor& right) {
  if (same_bits(left, right)) return true;
  const std::vector<double> first = left.values();
  double typical = 0;
  for (const double value : first)
    typical += std::isfinite(value) ? std::abs(value) / static_cast<double>(first.size()) : 0;
  return std::ranges::equal(first, right.values(), [&](double a, double b) {
    return a == b || (std::isnan(a) && std::isnan(b)) || std::abs(a - b) <= 1e-5 * (std::abs(a) + typical);
  });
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

class Shrinker {
 public:
  Shrinker(const Call& call, Verdict verdict, JudgeOptions options)
      : op_(call.op()),
        options_(std::move(options)),
        recipe_(parse_recipe(op_, verdict.recipe)),
        goal_(verdict.is_wrong() ? signature(verdict.findings.front()) : ""),
        call_(call),
        verdict_(std::move(verdict)),
        reference_(evaluate(call, recipe_).mid) {
    for (const Finding& finding : verdict_.findings) known_.insert(signature(finding));
  }

  ShrunkCall run() {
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

  // Short axes first: a whole head says more than a sliver of every head.
  bool cut_an_axis() {
    std::vector<Axis> axes;
    for (int id = 0; id < std::ssize(op_.axes); ++id) {
      const AxisSpec& axis = op_.axes[id];
      if (axis.is_free() && call_.sizes()[{id}] > std::max<Index>(axis.min, 1)) axes.push_back({id});
    }
    std::ranges::stable_sort(axes, {}, [&](Axis axis) { return call_.sizes()[axis]; });
    return std::ranges::any_of(axes, [&](Axis axis) {
      return std::ranges::any_of(halves(call_.sizes()[axis]),
                                 [&](Span half) { return attempt(cut_axis(call_, axis, half)); });
    });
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
  bool attempt(const Cut& cut, const std::vector<Carry>& replaced = {}, const Cut* head = nullptr) try {
    Capture capture = apply(call_, cut);
    std::set<std::string> computed = computed_;
    if (head != nullptr) resume_after(*head, capture, computed);
    const Call smaller(op_, std::move(capture));
    if (head == nullptr && bytes_of(smaller.capture()) >= bytes_of(call_.capture())) return false;
    Tensors reference = evaluate(smaller, recipe_).mid;
    Tensors whole = apply(call_, cut, reference_);
    for (const Carry& carry : replaced) {
      const std::string& name = op_[carry.after].name;
      take_reference(smaller, carry.after, reference.at(name), *smaller.output(carry.after));
      computed.insert("outputs/" + name);
      whole.erase(name);
    }
    const auto is_unchanged = [&](const auto& entry) { return same_values(entry.second, reference.at(entry.first)); };
    if (!std::ranges::all_of(whole, is_unchanged)) return false;
    Verdict verdict = judge(smaller, options_);
    if (!meets_goal(verdict)) return false;
    note_origins(cut);
    call_ = smaller;
    verdict_ = std::move(verdict);
    reference_ = std::move(reference);
    computed_ = std::move(computed);
    return true;
  } catch (const InputError&) {
    // The op does not take these sizes.
    return false;
  } catch (const Decline&) {
    // The sequence cannot go on from this cut.
    return false;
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
  Tensors reference_;
  Kept origins_;  ///< Where each position lay in the recording.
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
