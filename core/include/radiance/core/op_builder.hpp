#pragma once

#include "radiance/core/op.hpp"

namespace radiance {

/// Declares an op. Each method adds one thing and returns its handle.
class OpBuilder {
 public:
  OpBuilder(std::string name, std::string summary, std::string formula);

  Axis axis(AxisSpec spec);
  Axis derived(std::string name, std::string item, std::string doc, Formula formula);
  Axis constant(std::string name, std::string item, Index value);
  /// Keeps one free axis from exceeding another.
  void at_most(Axis axis, Axis limit);

  Operand input(std::string name, std::string doc, std::vector<Axis> axes, std::string format, Fill fill);
  Operand output(std::string name, std::string doc, std::vector<Axis> axes, std::string format);
  /// An operand that the op reads and writes. The reference gives every element that no structure keeps.
  Operand in_place(std::string name, std::string doc, std::vector<Axis> axes, std::string format, Fill fill);
  /// An input that holds positions along `indexed`.
  Operand index(std::string name, std::string doc, std::vector<Axis> axes, std::string format, Axis indexed);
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
