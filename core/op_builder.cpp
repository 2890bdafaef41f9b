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
               .kind = AxisKind::derived,
               .min = 0,
               .formula = std::move(formula)});
}

Axis OpBuilder::constant(std::string name, std::string item, Index value) {
  return derived(std::move(name), std::move(item), std::to_string(value), [value](const Sizes&) { return value; });
}

PackedBatch OpBuilder::packed(BatchSpec spec, const Condition& present) {
  op_.batch = std::move(spec);
  const Axis tokens = axis({"tokens", "token", "packed rows, pad rows included", AxisKind::tokens, 0});
  const Axis sequences = axis({"sequences", "sequence", "padded ones included", AxisKind::sequences, 0});
  const Axis boundaries =
      derived("boundaries", "boundary", "sequences + 1", [=](const Sizes& s) { return s[sequences] + 1; });
  op_.axes[sequences.id].infer = [=](const Sizes& s) { return s[boundaries] - 1; };
  const bool is_optional = !present.setting.empty();
  const Operand cu_seqlens =
      operand({.name = "cu_seqlens",
               .doc = is_optional ? "Where each sequence starts. Absent: one token each" : "Where each sequence starts",
               .forms = {{{boundaries}}},
               .format = "i32",
               .strides = Strides::dense,
               .optional = is_optional,
               .present = present,
               .role = Role::cu_seqlens});
  return {tokens, sequences, cu_seqlens};
}

Operand OpBuilder::slot_index(std::string name, std::vector<Form> forms) {
  if (op_.find_param("null_slot") == nullptr) {
    param({"null_slot",
           "The slot that marks a padded sequence, which changes no state",
           ParamType::integer,
           {"0", "-1"}});
    param({"pad_rows",
           "What becomes of output rows of padded sequences, and of those after the last sequence",
           ParamType::word,
           {"free", "zero", "untouched"}});
  }
  return operand({.name = std::move(name),
                  .doc = "Each sequence's place in the state pool",
                  .forms = std::move(forms),
                  .format = "i32",
                  .role = Role::slot});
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

Operand OpBuilder::state(std::string name, std::string doc, Operand slots, std::vector<Axis> axes, std::string format,
                         Fill fill) {
  axes.insert(axes.begin(), axis({op_[slots].name + "s", "slot", "slots of " + name, AxisKind::slots, 0}));
  const Operand handle = input(std::move(name), std::move(doc), std::move(axes), std::move(format), std::move(fill));
  (*this)[handle].direction = Direction::state;
  (*this)[handle].slots = slots;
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
