#include "laws.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "bit_diff.hpp"
#include "radiance/check/supports.hpp"
#include "radiance/core/cut.hpp"
#include "radiance/core/error.hpp"

namespace radiance {
namespace {

Capture cut_sequence(const Call& call, Index n, Span tokens = all) {
  return apply(call, cut_batch(call, {{n, 1}, tokens}));
}

class LawTest {
 public:
  LawTest(const Fixture& fixture, const Call& done, const Kernel& kernel, Device& device)
      : fixture_(fixture), op_(done.op()), done_(done), kernel_(kernel), device_(device) {}

  std::vector<Finding> layout() const {
    Case dense = fixture_.source();
    for (auto& [name, value] : dense.settings) {
      if (name.ends_with(".layout") && allowed_values(kernel_.serves, name) == nullptr) value = "dense";
    }
    if (dense.settings == fixture_.settings) throw Decline("the operands are dense already");
    return differing_outputs(done_, execute(make_fixture(dense), kernel_, device_).call, "law",
                             "these layouts and dense ones, against the law 'layout'");
  }

  std::vector<Finding> padding() const {
    const Case other = fixture_.source().with("poison", fixture_.poison == Poison::nan ? "huge" : "nan");
    return differing_outputs(done_, execute(make_fixture(other), kernel_, device_).call, "law",
                             "the two poisons, against the law 'padding'");
  }

  // Another order of f32 sums shows in few 16-bit outputs, so several members of the batch are tried.
  std::vector<Finding> batch() const {
    constexpr std::size_t most_members = 8;
    const bool has_sequences = done_.batch().tokens.has_value();
    const Axis rows = has_sequences ? *done_.batch().tokens : independent_rows();
    std::vector<Index> members = has_sequences ? sequences_of(1) : std::vector<Index>(done_.sizes()[rows]);
    if (!has_sequences) std::iota(members.begin(), members.end(), 0);
    if (done_.sizes()[rows] < 2) throw Decline("the batch has one row");
    random().shuffle(members);
    members.resize(std::min(members.size(), most_members));
    for (const Index n : members) {
      const Capture part = has_sequences ? cut_sequence(done_, n) : apply(done_, cut_axis(done_, rows, {n, 1}));
      std::vector<Finding> findings = compare(part, run(part),
                                              fmt::format("{} {} in the batch and alone, against the law 'batch'",
                                                          has_sequences ? "sequence" : op_[rows].item, n));
      if (!findings.empty()) return findings;
    }
    return {};
  }

  std::vector<Finding> split() const {
    if (!done_.batch().tokens) throw Decline("the op has no sequences");
    const Index step = done_.batch().step;
    const Index n = random().pick(sequences_of(step + 1));
    const Index length = done_.batch().sequences[n].tokens.count;
    const Index cut = step * random().between(1, (length - 1) / step);
    // The whole runs alone too, so that the law 'batch' plays no part.
    const Call whole = run(cut_sequence(done_, n));
    const Call head = run(cut_sequence(whole, 0, {0, cut}));
    Capture rest = cut_sequence(whole, 0, {cut, length - cut});
    resume(head, head.capture().outputs, rest);
    const std::string sides =
        fmt::format("sequence {} whole and split after {} tokens, against the law 'split'", n, cut);
    std::vector<Finding> findings = compare(cut_sequence(whole, 0, {0, cut}), head, sides, true);
    return findings.empty() ? compare(rest, run(rest), sides + ", in the second part", true) : findings;
  }

 private:
  Random random() const { return Random(fixture_.source().integer("seed")).fork("law"); }

  // The first axis of the first output. An output that is not cut with it depends on the whole batch.
  Axis independent_rows() const {
    std::vector<Form> forms;
    for (int id = 0; id < std::ssize(op_.operands); ++id) {
      if (done_.output({id}) != nullptr) forms.push_back(done_.form({id}));
    }
    const bool has_rows = !forms.empty() && !forms[0].axes.empty() && op_[forms[0].axes[0]].is_free();
    const Kept kept = has_rows ? cut_axis(done_, forms[0].axes[0], {0, 1}).kept : Kept();
    const auto is_cut = [&](const Form& form) {
      return std::ranges::any_of(form.axes, [&](Axis axis) { return kept.contains(axis.id); });
    };
    if (!has_rows || !std::ranges::all_of(forms, is_cut)) throw Decline("the op has no rows that stand alone");
    return forms[0].axes[0];
  }

  std::vector<Index> sequences_of(Index least_tokens) const {
    std::vector<Index> candidates;
    for (Index n = 0; n < std::ssize(done_.batch().sequences); ++n) {
      const Sequence& sequence = done_.batch().sequences[n];
      if (sequence.live() && sequence.tokens.count >= least_tokens) candidates.push_back(n);
    }
    if (candidates.empty()) throw Decline("no sequence is long enough");
    return candidates;
  }

  Call run(const Capture& capture) const {
    const Fixture part{Call(op_, capture), fixture_.offsets, fixture_.poison, fixture_.settings};
    if (const std::optional<std::string> reason = reason_unserved(part.call, kernel_.serves)) throw Decline(*reason);
    if (kernel_.serves.contains("lengths")) throw Decline("the kernel serves only certain lengths");
    return execute(part, kernel_, device_).call;
  }

  // `part` holds what the larger call gave. In a pool, only the positions that the smaller call changed are compared.
  std::vector<Finding> compare(Capture part, const Call& alone, const std::string& sides,
                               bool tokens_only = false) const {
    for (auto& [name, expected] : part.outputs) {
      const Operand operand = op_.find_operand(name).value();
      const Tensor& given = *alone.output(operand);
      if (tokens_only && !alone.form(operand).find(*alone.batch().tokens)) {
        expected = given;
      } else if (op_.table_of(op_[operand])) {
        for (Index row = 0; row < given.shape[0]; ++row) {
          if (same_bits(given.select(0, row), alone.input(operand)->select(0, row)))
            copy_elements(given.select(0, row), expected.select(0, row));
        }
      }
    }
    return differing_outputs(Call(op_, std::move(part)), alone, "law", sides);
  }

  const Fixture& fixture_;
  const Op& op_;
  const Call& done_;
  const Kernel& kernel_;
  Device& device_;
};

}  // namespace

std::vector<Finding> test_law(std::string_view law, const Fixture& fixture, const Call& done, const Kernel& kernel,
                              Device& device) {
  const LawTest test(fixture, done, kernel, device);
  if (law == law::layout) return test.layout();
  if (law == law::padding) return test.padding();
  if (law == law::batch) return test.batch();
  if (law == law::split) return test.split();
  return {};
}

}  // namespace radiance
