#include "radiance/check/supports.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "radiance/fixtures/case.hpp"
#include "radiance/fixtures/constraint.hpp"
#include "radiance/fixtures/layout.hpp"

namespace radiance {
namespace {

// A format's name, or that of another choice, whose operands then give the format.
bool has_format(const Call& call, Format format, const std::string& word) {
  if (const std::optional<Format> named = parse_format(word)) return format == *named;
  for (int id = 0; id < std::ssize(call.op().operands); ++id) {
    if (call.op().operands[id].format == word && call.input({id}) != nullptr) return call.input({id})->format == format;
  }
  return true;
}

// The stride of an axis of size 1 is never used.
bool has_strides(const Tensor& tensor, const Shape& strides, const Shape& wanted) {
  for (std::size_t axis = 0; axis < strides.size() && axis < wanted.size(); ++axis) {
    if (tensor.shape[axis] > 1 && strides[axis] != wanted[axis]) return false;
  }
  return true;
}

bool operand_allows(const Call& call, Operand operand, const std::string& setting, const std::string& value) {
  const OperandSpec& spec = call.op()[operand];
  const Tensor* const tensor = call.input(operand);
  if (spec.present.setting == setting && contains(spec.present.values, value) != (tensor != nullptr)) return false;
  if (tensor == nullptr) return true;
  if (const Form& first = spec.forms[0]; first.when.setting == setting && contains(first.when.values, value))
    return tensor->rank() == std::ssize(first.axes);
  if (spec.format == setting) return has_format(call, tensor->format, value);
  if (setting != spec.name + ".layout") return true;
  const auto strides = call.capture().strides.find(spec.name);
  return has_strides(*tensor, strides != call.capture().strides.end() ? strides->second : dense_strides(tensor->shape),
                     parse_layout(value).strides(tensor->shape));
}

// Settings that leave no trace in a call, such as its seed, allow anything.
bool allows(const Call& call, const std::string& setting, const std::string& text) {
  const Op& op = call.op();
  const std::string value = checked_value(op, setting, text);
  if (op.find_param(setting) != nullptr) {
    Settings params = call.capture().params;
    params[setting] = value;
    resolve_automatic(op, call.sizes(), params);
    return params == call.capture().params;
  }
  if (const std::optional<Axis> axis = op.find_axis(setting)) return std::to_string(call.sizes()[*axis]) == value;
  for (int id = 0; id < std::ssize(op.operands); ++id) {
    if (!operand_allows(call, {id}, setting, value)) return false;
  }
  return true;
}

}  // namespace

std::optional<std::string> reason_unserved(const Call& call, const Narrowing& serves) {
  if (const auto broken = broken_constraint(call.op(), serves, call.sizes())) return "it serves only " + *broken;
  Narrowing each = serves;
  each.erase(constraints_name);
  each.merge(call.op().opt_in_defaults());
  if (const auto layouts = each.extract("layout")) {
    for (const OperandSpec& spec : call.op().operands) each.emplace(spec.name + ".layout", layouts.mapped());
  }
  for (const auto& [setting, values] : each) {
    if (std::ranges::none_of(values,
                             [&, &key = setting](const std::string& value) { return allows(call, key, value); }))
      return fmt::format("it serves only {}={}", setting, join(values, " or "));
  }
  return std::nullopt;
}

}  // namespace radiance
