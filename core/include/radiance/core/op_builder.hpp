#pragma once

#include "radiance/core/op.hpp"

namespace radiance {

/// The axes and the operand that describe a packed batch.
struct PackedBatch {
  Axis tokens;
  Axis sequences;
  Operand cu_seqlens;
};

/// Declares an op. Each method adds one thing and returns its handle.
class OpBuilder {
 public:
  OpBuilder(std::string name, std::string summary, std::string formula);

  Axis axis(AxisSpec spec);
  Axis derived(std::string name, std::string item, std::string doc, Formula formula);
  Axis constant(std::string name, std::string item, Index value);

  /// Sequences packed along a token axis. If `present` names a setting, cu_seqlens is optional, and without it each
  /// sequence has one token.
  PackedBatch packed(BatchSpec spec, const Condition& present = {});
  /// An operand that selects slots of a state. Brings the parameters null_slot and pad_rows.
  Operand slot_index(std::string name, std::vector<Form> forms);

  Operand input(std::string name, std::string doc, std::vector<Axis> axes, std::string format, Fill fill);
  Operand output(std::string name, std::string doc, std::vector<Axis> axes, std::string format);
  /// An operand that the op reads and writes. The reference must give every element.
  Operand in_place(std::string name, std::string doc, std::vector<Axis> axes, std::string format, Fill fill);
  /// An input that holds positions along `indexed`.
  Operand index(std::string name, std::string doc, std::vector<Axis> axes, std::string format, Axis indexed);
  /// A pool of slots, each of shape `axes`, that the op reads and writes in place.
  Operand state(std::string name, std::string doc, Operand slots, std::vector<Axis> axes, std::string format,
                Fill fill);
  Operand operand(OperandSpec spec);
  /// Makes an operand optional, with a yes-or-no choice of the same name for generated cases.
  Operand optional(Operand operand);

  Param param(ParamSpec spec);
  void choice(ChoiceSpec spec);
  void step(StepSpec spec);

  OperandSpec& operator[](Operand operand) { return op_.operands[operand.id]; }
  Op* operator->() { return &op_; }
  const Op& declared() const { return op_; }

  Op reference(std::function<void(Frame&)> function);

 private:
  Op op_;
};

}  // namespace radiance
