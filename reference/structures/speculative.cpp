// A step that first rolls each sequence back to the last token that was accepted.
#include <fmt/format.h>

#include <algorithm>

#include "radiance/core/error.hpp"
#include "ragged.hpp"

namespace radiance {
namespace {

class Speculative final : public Structure {
 public:
  Axis window;
  Condition speculates;

  void plan(const Op& /*op*/, const Settings& settings, Sizes& sizes) const override {
    Index& size = sizes.values[window.id] = 1;
    if (!holds(speculates, settings)) return;
    for (const SequencePlan& sequence : lengths_of(settings)) {
      if (sequence.live()) size = std::max({size, sequence.length, sequence.accepted});
    }
  }

  std::vector<double> indices(const OperandSpec& /*operand*/, const Shape& /*shape*/, const Settings& settings,
                              const Sizes& /*sizes*/, Random /*random*/) const override {
    std::vector<double> counts;
    for (const SequencePlan& sequence : lengths_of(settings)) counts.push_back(static_cast<double>(sequence.accepted));
    return counts;
  }

  void vary(Settings& settings, const Sizes& sizes, Random /*random*/) const override {
    settings["lengths"] = each_changed(
        settings, [&](SequencePlan& s) { s.accepted = s.length > 0 ? s.accepted % sizes[window] + 1 : 1; });
  }

  void add_features(const Settings& settings, Features& features) const override {
    features["several tokens accepted"] =
        std::ranges::any_of(lengths_of(settings), [](const SequencePlan& s) { return s.accepted > 1; });
    features["a discarded step"] = std::ranges::count(lengths_of(settings), 0, &SequencePlan::accepted) > 0;
  }

  std::vector<Probe> probes(const Settings& settings) const override {
    return {
        {"lengths", each_changed(settings, [](SequencePlan& s) { s.accepted = 1; }), "passes when num_accepted is 1"}};
  }

  void bind(const Op& /*op*/, const Capture& capture, Sizes& sizes, Batch& batch) const override {
    Index& size = sizes.values[window.id] = 1;
    for (Index n = 0; capture.inputs.contains("num_accepted") && n < std::ssize(batch.sequences); ++n) {
      const Index accepted = accepted_tokens(capture, batch, n);
      if (batch.sequences[n].live()) size = std::max({size, batch.sequences[n].tokens.count, accepted});
    }
  }

  void resume(const Call& head, Capture& rest) const override {
    if (const Tensor* counts = find_input(rest, "num_accepted"))
      counts->set({0}, static_cast<double>(head.batch().sequences[0].tokens.count));
  }
};

}  // namespace

Axis declare_speculation(OpBuilder& op, const PackedBatch& batch, const Condition& speculates) {
  const auto structure = std::make_shared<Speculative>();
  op->structures.push_back(structure);
  structure->speculates = speculates;
  const auto draw = [axis = batch.ragged->length_axis()](Random& random, SequencePlan& sequence) {
    if (sequence.length > 0) sequence.accepted = random.chance(0.08) ? 0 : draw_size(random, axis, axis.max);
  };
  batch.ragged->marks.push_back({'a', "aN one with N accepted, and a0 a discarded step", speculates, draw});
  op.operand({.name = "num_accepted",
              .doc =
                  "How many tokens of the previous step were accepted. The state is rolled back to the last of them. "
                  "0 marks a discarded step, which is treated as a padded sequence",
              .forms = {{{batch.sequences}}},
              .format = "i32",
              .strides = Strides::dense,
              .optional = true,
              .present = speculates,
              .owner = structure.get()});
  return structure->window = op.axis({.name = "window",
                                      .item = "token",
                                      .doc = "the most tokens, new or accepted, of a speculative sequence; else 1",
                                      .owner = structure.get()});
}

Index accepted_tokens(const Capture& capture, const Batch& batch, Index sequence) {
  const Tensor* const counts = find_input(capture, "num_accepted");
  // An empty sequence is skipped before its count is read.
  const Index accepted =
      counts != nullptr && batch.sequences[sequence].tokens.count > 0 ? integer_at(*counts, {sequence}) : 1;
  if (accepted < 0)
    throw InputError(fmt::format("num_accepted of sequence {} is {}; it must be at least 0", sequence, accepted));
  return accepted;
}

}  // namespace radiance
