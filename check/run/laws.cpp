#include "laws.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "bit_diff.hpp"
#include "radiance/check/supports.hpp"
#include "radiance/core/error.hpp"

namespace radiance {
namespace {

// Positions to keep, by axis.
using Cuts = std::map<int, Span>;

Tensor cut_tensor(Tensor tensor, const Form& form, const Cuts& cuts) {
  for (Index position = 0; position < tensor.rank(); ++position) {
    const auto found = cuts.find(form.axes[position].id);
    if (found != cuts.end()) tensor = tensor.slice(position, found->second.begin, found->second.count);
  }
  return tensor.clone();
}

// The copy has tensors of its own, and keeps the strides.
Capture cut_call(const Call& call, const Cuts& cuts) {
  Capture capture = call.capture();
  for (Tensors* tensors : {&capture.inputs, &capture.outputs}) {
    for (auto& [name, tensor] : *tensors)
      tensor = cut_tensor(tensor, call.form(call.op().find_operand(name).value()), cuts);
  }
  return capture;
}

Tensor* find_role(const Op& op, Capture& capture, Role role) {
  const auto operand = op.find_operand(role);
  const auto found = operand ? capture.inputs.find(op[*operand].name) : capture.inputs.end();
  return found == capture.inputs.end() ? nullptr : &found->second;
}

// A call on some tokens of one sequence. They begin at a chunk.
Capture cut_sequence(const Call& call, Index n, Span tokens) {
  const Op& op = call.op();
  const Sequence& sequence = call.batch().sequences[n];
  const Index chunk = std::max<Index>(op.batch->chunk, 1);
  Cuts cuts;
  for (int axis = 0; axis < std::ssize(op.axes); ++axis) {
    const AxisKind kind = op.axes[axis].kind;
    if (kind == AxisKind::tokens) cuts[axis] = {sequence.tokens.begin + tokens.begin, tokens.count};
    if (kind == AxisKind::sequences) cuts[axis] = {n, 1};
    if (kind == AxisKind::chunks)
      cuts[axis] = {sequence.first_chunk + tokens.begin / chunk, ceil_div(tokens.count, chunk)};
  }
  Capture capture = cut_call(call, cuts);
  if (Tensor* boundaries = find_role(op, capture, Role::cu_seqlens))
    *boundaries = Tensor::from_values(boundaries->format, {2}, std::array{0.0, static_cast<double>(tokens.count)});
  return capture;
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
    const auto output = std::ranges::find_if(
        op_.operands, [](const OperandSpec& spec) { return spec.direction != Direction::input && !spec.is_pool(); });
    if (output == op_.operands.end() || output->forms[0].axes.empty()) throw Decline("the op has no rows");
    const Axis rows = output->forms[0].axes[0];
    std::vector<Index> members = op_.batch ? sequences_of(1) : std::vector<Index>(done_.sizes()[rows]);
    if (!op_.batch) std::iota(members.begin(), members.end(), 0);
    if (done_.sizes()[rows] < 2) throw Decline("the batch has one row");
    random().shuffle(members);
    members.resize(std::min(members.size(), most_members));
    for (const Index n : members) {
      const Capture part = op_.batch ? cut_sequence(done_, n, {0, done_.batch().sequences[n].tokens.count})
                                     : cut_call(done_, {{rows.id, {n, 1}}});
      std::vector<Finding> findings = compare(part, run(part),
                                              fmt::format("{} {} in the batch and alone, against the law 'batch'",
                                                          op_.batch ? "sequence" : op_[rows].item, n));
      if (!findings.empty()) return findings;
    }
    return {};
  }

  std::vector<Finding> split() const {
    if (!op_.batch) throw Decline("the op has no sequences");
    const Index chunk = std::max<Index>(op_.batch->chunk, 1);
    const Index n = random().pick(sequences_of(chunk + 1));
    const Index length = done_.batch().sequences[n].tokens.count;
    const Index cut = chunk * random().between(1, (length - 1) / chunk);
    // The whole runs alone too, so that the law 'batch' plays no part.
    const Call whole = run(cut_sequence(done_, n, {0, length}));
    const Call head = run(cut_sequence(whole, 0, {0, cut}));
    Capture rest = cut_sequence(whole, 0, {cut, length - cut});
    carry_state(head, cut, rest);
    const std::string sides =
        fmt::format("sequence {} whole and split after {} tokens, against the law 'split'", n, cut);
    std::vector<Finding> findings = compare(cut_sequence(whole, 0, {0, cut}), head, sides, true);
    return findings.empty() ? compare(rest, run(rest), sides + ", in the second part", true) : findings;
  }

 private:
  Random random() const { return Random(fixture_.source().integer("seed")).fork("law"); }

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

  // `part` holds what the larger call gave. In a pool, only the slots that the smaller call changed are compared.
  std::vector<Finding> compare(Capture part, const Call& alone, const std::string& sides,
                               bool tokens_only = false) const {
    for (auto& [name, expected] : part.outputs) {
      const Operand operand = op_.find_operand(name).value();
      const Tensor& given = *alone.output(operand);
      if (tokens_only && op_.leading_kind(op_[operand]) != AxisKind::tokens) {
        expected = given;
      } else if (op_[operand].is_pool()) {
        for (Index slot = 0; slot < given.shape[0]; ++slot) {
          if (same_bits(given.select(0, slot), alone.input(operand)->select(0, slot)))
            copy_elements(given.select(0, slot), expected.select(0, slot));
        }
      }
    }
    return differing_outputs(Call(op_, std::move(part)), alone, "law", sides);
  }

  // Makes `rest` go on from where `head`, of `cut` tokens, ended.
  void carry_state(const Call& head, Index cut, Capture& rest) const {
    if (Tensor* flags = find_role(op_, rest, Role::has_initial_state)) flags->set({0}, 1);
    Tensor* const accepted = find_role(op_, rest, Role::num_accepted);
    if (accepted != nullptr) accepted->set({0}, static_cast<double>(cut));
    for (const OperandSpec& spec : op_.operands) {
      if (spec.is_pool()) {
        rest.inputs.at(spec.name) = head.capture().outputs.at(spec.name);
        const Tensor& table = rest.inputs.at(op_[spec.slots].name);
        if (table.rank() == 1) continue;
        const double slot = table.value({0, cut - 1});
        if (slot == parse_real(head.param_or("null_slot", "0"), "null_slot"))
          throw Decline("the state at the cut is not kept");
        if (accepted == nullptr) table.set({0, 0}, slot);
      } else if (spec.direction == Direction::output && op_.leading_kind(spec) == AxisKind::sequences) {
        rest.inputs[initial_state_for(spec).name] = head.capture().outputs.at(spec.name);
      }
    }
  }

  // An op without a pool takes its state through the input that has the shape of the final one.
  const OperandSpec& initial_state_for(const OperandSpec& final_state) const {
    const auto found = std::ranges::find_if(op_.operands, [&](const OperandSpec& spec) {
      return spec.direction == Direction::input &&
             std::ranges::equal(spec.forms[0].axes, final_state.forms[0].axes, {}, &Axis::id, &Axis::id);
    });
    if (found == op_.operands.end()) throw Decline("the op takes no initial state");
    return *found;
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
