#pragma once

#include "radiance/core/structure.hpp"
#include "radiance/reference/lengths.hpp"
#include "radiance/reference/structures.hpp"

namespace radiance {

/// Sequences packed along one axis. It owns the setting `lengths`, to whose entries other structures add their marks.
class Ragged final : public Structure {
 public:
  struct Mark {
    char letter;
    std::string doc;
    Condition when;  ///< Under which a case can have it.
    std::function<void(Random&, SequencePlan&)> draw;
  };

  Ragged(OpBuilder& op, RaggedSpec lengths, const Condition& packed);

  RaggedSpec spec;
  Axis tokens;
  Axis sequences;
  std::optional<Axis> chunks;
  std::vector<Mark> marks;

  /// The range of a length, as if it were an axis.
  AxisSpec length_axis() const { return {.max = spec.longest, .edges = spec.edges}; }

  std::vector<SettingSpec> settings() const override;
  std::vector<Knob> draw(Drawing& drawing) const override;
  std::vector<Trait> traits() const override;
  void serve(Drawing& drawing, Index load) const override;
  void keep_rows_few(Drawing& drawing) const override;
  void finish(Drawing& drawing) const override;
  void plan(const Op& op, const Settings& settings, Sizes& sizes) const override;
  std::vector<double> indices(const OperandSpec& operand, const Shape& shape, const Settings& settings,
                              const Sizes& sizes, Random random) const override;
  void vary(Settings& settings, const Sizes& sizes, Random random) const override;
  void add_features(const Settings& settings, Features& features) const override;
  std::vector<Probe> probes(const Settings& settings) const override;

  void bind(const Op& op, const Capture& capture, Sizes& sizes, Batch& batch) const override;
  void reads(const Call& call, Operand operand, Usage& usage) const override;
  void writes(const Call& call, Operand operand, Usage& usage) const override;
  std::string describe(const Call& call, Operand operand, Axis axis, Index position) const override;

  void cut(const Call& call, const Portion& portion, Cut& cut) const override;
  std::vector<Carry> carries(const Op& op) const override;
  void resume(const Call& head, Capture& rest) const override;

 private:
  /// A graph pads its batch, and kernels drop their masks for whole tiles. So many pad rows are cut back to make one.
  static constexpr Index row_tile = 32;

  const Mark* find_mark(char letter) const;
  bool allows(char letter, const Settings& settings) const;
  std::vector<SequencePlan> draw_sequences(Drawing& drawing) const;
  Knob count_knob(Drawing& drawing) const;
  Knob length_knob(Drawing& drawing) const;
  Knob edges_knob(Drawing& drawing) const;
  Trait length_trait() const;
  Trait idle_trait() const;

  Condition packed_;
};

/// For a structure that can mark a sequence as padded.
void declare_pad_rows(OpBuilder& op);
/// Changes the lengths of a case that is being drawn, unless they are pinned.
void change_lengths(Drawing& drawing, const std::function<void(std::vector<SequencePlan>&)>& change);
/// The tokens of a sequence that a portion keeps, counted from its start.
Span kept_tokens(const Portion& portion, const Sequence& sequence);

/// Null if absent.
const Tensor* find_input(const Capture& capture, std::string_view name);
/// Clamped, so that a huge i64 stays out of range instead of overflowing.
Index integer_at(const Tensor& tensor, const Shape& index);

}  // namespace radiance
