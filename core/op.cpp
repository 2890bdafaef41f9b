#include "radiance/core/op.hpp"

#include <algorithm>

namespace radiance {
namespace {

template <class Handle, class Spec, class Key, class Member>
std::optional<Handle> find_handle(const std::vector<Spec>& specs, const Key& key, Member member) {
  const auto found = std::ranges::find(specs, key, member);
  return found == specs.end() ? std::nullopt : std::optional(Handle{static_cast<int>(found - specs.begin())});
}

}  // namespace

std::optional<Index> Form::find(Axis axis) const {
  const auto found = std::ranges::find(axes, axis.id, &Axis::id);
  return found == axes.end() ? std::nullopt : std::optional(found - axes.begin());
}

std::optional<Operand> Op::find_operand(std::string_view wanted) const {
  return find_handle<Operand>(operands, wanted, &OperandSpec::name);
}

std::optional<Axis> Op::batch_axis() const {
  const auto result = std::ranges::find_if(operands, [](const OperandSpec& spec) {
    return spec.direction != Direction::input && !spec.forms[0].axes.empty();
  });
  return result != operands.end() ? std::optional(result->forms[0].axes[0]) : std::nullopt;
}

std::optional<Operand> Op::table_of(const OperandSpec& pool) const {
  for (int id = 0; id < std::ssize(operands); ++id) {
    const OperandSpec& table = operands[id];
    if (table.owner != nullptr && table.indexes && pool.forms[0].find(*table.indexes) == 0) return Operand{id};
  }
  return std::nullopt;
}

std::optional<Axis> Op::find_axis(std::string_view wanted) const {
  return find_handle<Axis>(axes, wanted, &AxisSpec::name);
}

const ParamSpec* Op::find_param(std::string_view wanted) const {
  const auto param = find_handle<Param>(params, wanted, &ParamSpec::name);
  return param ? &params[param->id] : nullptr;
}

std::vector<Format> Op::formats_of(const OperandSpec& operand) const {
  std::vector<Format> formats;
  for (std::vector<std::string> words{operand.format}; !words.empty();) {
    const std::string word = std::move(words.back());
    words.pop_back();
    if (const auto choice = std::ranges::find(choices, word, &ChoiceSpec::name); choice != choices.end()) {
      words.insert(words.end(), choice->values.rbegin(), choice->values.rend());
    } else if (const Format format = parse_format(word).value(); std::ranges::count(formats, format) == 0) {
      formats.push_back(format);
    }
  }
  return formats;
}

Narrowing Op::opt_in_defaults() const {
  Narrowing defaults;
  for (const ParamSpec& param : params) {
    if (param.opt_in) defaults[param.name] = {param.values.front()};
  }
  for (const OperandSpec& operand : operands) {
    if (operand.opt_in) defaults[operand.present.setting] = {"no"};
  }
  return defaults;
}

bool holds(const Condition& condition, const Settings& settings) {
  const auto found = settings.find(condition.setting);
  return found == settings.end() || contains(condition.values, found->second);
}

const Form& form_of(const OperandSpec& operand, const Settings& settings) {
  return *std::ranges::find_if(operand.forms, [&](const Form& form) { return holds(form.when, settings); });
}

Shape shape_of(const Form& form, const Sizes& sizes) {
  Shape shape;
  for (const Axis axis : form.axes) shape.push_back(sizes[axis]);
  return shape;
}

std::string to_string(const Op& op, const Form& form) {
  std::vector<std::string> names;
  names.reserve(form.axes.size());
  for (const Axis axis : form.axes) names.push_back(op[axis].name);
  return "[" + join(names, ", ") + "]";
}

}  // namespace radiance
