// From a file as people write it to a call, without losing a parameter on the way.
#include <fmt/format.h>

#include <algorithm>

#include "radiance/check/recorded.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/reference/equations.hpp"

namespace radiance {
namespace {

// Where each thing lay that the file's reader or writer had no place for, and its value.
Settings ignored_in(const Capture& capture) {
  Settings ignored;
  for (const auto& [key, value] : capture.meta) {
    if (key.starts_with("ignored.") || key.starts_with("root.")) ignored[key.substr(key.find('.') + 1)] = value;
  }
  return ignored;
}

bool is_default(const ParamSpec& param, const std::string& value) {
  try {
    return canonical_value(param, value) == param.values.front();
  } catch (const InputError&) {
    return false;
  }
}

void refuse_misplaced(const Op& op, const Capture& capture) {
  for (const auto& [place, value] : ignored_in(capture)) {
    const std::string name = place.substr(place.find_last_of("/.") + 1);
    const ParamSpec* const param = op.find_param(lower_case(name));
    // Call has its own words for an attribute of the root.
    if (param != nullptr && place != param->name && !capture.params.contains(param->name) &&
        !is_default(*param, value)) {
      throw InputError(
          fmt::format("the parameter {} is not in params, but {} is {}; give it there as a number or a word",
                      param->name, place, value));
    }
    const std::optional<Operand> operand = op.find_operand(name);
    if (operand && op[*operand].optional && !capture.inputs.contains(name) && value.starts_with("a "))
      throw InputError(fmt::format("the operand inputs/{} is absent, but {} is {}; give it there", name, place, value));
  }
}

void take_scalar_inputs(const Op& op, Capture& capture) {
  for (const ParamSpec& param : op.params) {
    const auto input = capture.inputs.find(param.name);
    if (input == capture.inputs.end() || input->second.size() != 1 || op.find_operand(param.name)) continue;
    // If params has it too, Call refuses the input.
    if (!capture.params.emplace(param.name, fmt::format("{}", input->second.values().front())).second) continue;
    capture.inputs.erase(input);
    capture.strides.erase(param.name);
  }
}

// The strides once the first `count` axes are one, if a single stride walks them.
std::optional<Shape> merged_strides(const Shape& shape, const Shape& strides, Index count) {
  Shape merged(strides.begin() + count - 1, strides.end());
  Index inner = 1;
  for (Index axis = count - 1; axis >= 0; inner *= shape[axis--]) {
    if (shape[axis] <= 1) continue;
    if (inner == 1) merged.front() = strides[axis];
    if (inner == 0 || strides[axis] % inner != 0 || strides[axis] / inner != merged.front()) return std::nullopt;
  }
  return merged;
}

// An op over rows treats each row alike, so [tokens, heads, channels] is [rows, channels].
void flatten_rows(const Op& op, Capture& capture) {
  std::optional<Shape> first_leading;
  for (Tensors* tensors : {&capture.inputs, &capture.outputs}) {
    for (auto& [name, tensor] : *tensors) {
      const std::optional<Operand> operand = op.find_operand(name);
      if (!operand || op[*operand].forms.size() != 1) continue;
      const std::vector<Axis>& axes = op[*operand].forms.front().axes;
      const Index count = tensor.rank() - std::ssize(axes) + 1;
      if (count < 2 || axes.empty() || op[axes.front()].name != "rows") continue;
      Shape leading(tensor.shape.begin(), tensor.shape.begin() + count);
      const Index rows = element_count(leading);
      std::erase(leading, 1);
      if (leading.size() > 1 && first_leading.value_or(leading) != leading) {
        throw InputError(fmt::format("inconsistent shapes: the rows of {} are {}, but another operand's are {}", name,
                                     to_string(leading), to_string(*first_leading)));
      }
      if (leading.size() > 1) first_leading = leading;
      const auto strides = capture.strides.find(name);
      if (strides != capture.strides.end() && std::ssize(strides->second) == tensor.rank()) {
        const std::optional<Shape> merged = merged_strides(tensor.shape, strides->second, count);
        capture.strides.erase(strides);
        if (merged) capture.strides[name] = *merged;
      }
      if (!tensor.is_dense()) tensor = tensor.clone();
      tensor.shape.erase(tensor.shape.begin(), tensor.shape.begin() + count - 1);
      tensor.shape.front() = rows;
      tensor.strides = dense_strides(tensor.shape);
    }
  }
}

}  // namespace

Call recorded_call(Capture capture) {
  if (capture.graph) return {op_of_graph(capture), capture};
  const Op& op = find_op(capture.op);
  take_scalar_inputs(op, capture);
  refuse_misplaced(op, capture);
  flatten_rows(op, capture);
  return {op, std::move(capture)};
}

bool gives_param(const Capture& capture, const std::string& name) {
  return capture.params.contains(name) || capture.inputs.contains(name);
}

void note_defaults(const Capture& capture, const Call& call, Verdict& verdict) {
  if (!verdict.is_wrong()) return;
  std::vector<std::string> defaults, unread;
  for (const auto& [name, value] : call.capture().params) {
    if (gives_param(capture, name)) continue;
    defaults.push_back(name + "=" + value);
    if (capture.meta.contains(name)) unread.push_back("meta/" + name);
  }
  if (defaults.empty()) return;
  for (const auto& [place, value] : ignored_in(capture)) {
    if (unread.size() < 8) unread.push_back(place);
  }
  verdict.notes.push_back(fmt::format("params does not give these, so their defaults were assumed: {}{}{}",
                                      join(defaults, ", "),
                                      unread.empty() ? "" : ". Not read as parameters: ", join(unread, ", ")));
}

}  // namespace radiance
