#include "radiance/core/op_builder.hpp"

namespace radiance {

OpBuilder::OpBuilder(std::string name, std::string summary, std::string formula) {
  op_.name = std::move(name);
  op_.summary = std::move(summary);
  op_.formula = std::move(formula);
}

Axis OpBuilder::axis(AxisSpec spec) {
  op_.axes.push_back(std::move(spec));
  return {static_cast<int>(op_.axes.size()) - 1};
}

Axis OpBuilder::derived(std::string name, std::string item, std::string doc, Formula formula) {
  return axis({.name = std::move(name),
               .item = std::move(item),
               .doc = std::move(doc),
               .min = 0,
               .formula = std::move(formula)});
}

Axis OpBuilder::constant(std::string name, std::string item, Index value) {
  return derived(std::move(name), std::move(item), std::to_string(value), [value](const Sizes&) { return value; });
}

void OpBuilder::at_most(Axis axis, Axis limit) {
  op_.axes[axis.id].rule = {"at most " + op_[limit].name, [=](const Sizes& s) { return std::min(s[axis], s[limit]); }};
}

Operand OpBuilder::input(std::string name, std::string doc, std::vector<Axis> axes, std::string format, Fill fill) {
  const Strides strides = axes.size() <= 1 ? Strides::dense : Strides::pitched;
  return operand({.name = std::move(name),
                  .doc = std::move(doc),
                  .forms = {{std::move(axes)}},
                  .format = std::move(format),
                  .strides = strides,
                  .fill = std::move(fill)});
}

Operand OpBuilder::output(std::string name, std::string doc, std::vector<Axis> axes, std::string format) {
  const Operand handle = input(std::move(name), std::move(doc), std::move(axes), std::move(format), {});
  (*this)[handle].direction = Direction::output;
  return handle;
}

Operand OpBuilder::in_place(std::string name, std::string doc, std::vector<Axis> axes, std::string format, Fill fill) {
  const Operand handle = input(std::move(name), std::move(doc), std::move(axes), std::move(format), std::move(fill));
  (*this)[handle].direction = Direction::state;
  return handle;
}

Operand OpBuilder::index(std::string name, std::string doc, std::vector<Axis> axes, std::string format, Axis indexed) {
  const Operand handle = input(std::move(name), std::move(doc), std::move(axes), std::move(format), {});
  (*this)[handle].indexes = indexed;
  return handle;
}

Operand OpBuilder::operand(OperandSpec spec) {
  op_.operands.push_back(std::move(spec));
  return {static_cast<int>(op_.operands.size()) - 1};
}

Operand OpBuilder::optional(Operand operand) {
  OperandSpec& spec = (*this)[operand];
  spec.optional = true;
  spec.present = {spec.name, {"yes"}};
  choice({spec.name, "Whether the case has this operand", {"no", "yes"}});
  return operand;
}

Param OpBuilder::param(ParamSpec spec) {
  op_.params.push_back(std::move(spec));
  return {static_cast<int>(op_.params.size()) - 1};
}

void OpBuilder::choice(ChoiceSpec spec) { op_.choices.push_back(std::move(spec)); }
void OpBuilder::step(StepSpec spec) { op_.steps.push_back(std::move(spec)); }

Op OpBuilder::reference(std::function<void(Frame&)> function) {
  op_.reference = std::move(function);
  return op_;
}

}  // namespace radiance
