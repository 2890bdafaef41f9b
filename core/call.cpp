#include "radiance/core/call.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "radiance/core/error.hpp"
#include "radiance/core/structure.hpp"

namespace radiance {
namespace {

const Tensor* find(const Tensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  return found == tensors.end() ? nullptr : &found->second;
}

template <class Spec>
std::string names_of(const std::vector<Spec>& specs) {
  std::vector<std::string> names;
  names.reserve(specs.size());
  for (const Spec& spec : specs) names.push_back(spec.name);
  return names.empty() ? "none" : join(names, ", ");
}

// A misspelt optional operand would otherwise change the verdict without a word.
void check_names(const Op& op, const Capture& capture) {
  for (const Tensors* tensors : {&capture.inputs, &capture.outputs}) {
    for (const auto& [name, tensor] : *tensors) {
      if (!op.find_operand(name)) {
        throw InputError(fmt::format("{} has no operand '{}'; it has {}", op.name, name, names_of(op.operands)));
      }
    }
  }
}

void check_presence(const Op& op, const Capture& capture) {
  for (const OperandSpec& spec : op.operands) {
    if (spec.optional && !capture.inputs.contains(spec.name) && !capture.outputs.contains(spec.name)) continue;
    if (spec.direction != Direction::output && !capture.inputs.contains(spec.name)) {
      throw InputError(fmt::format("the operand inputs/{} is missing", spec.name));
    }
    if (spec.direction != Direction::input && !capture.outputs.contains(spec.name)) {
      throw InputError(fmt::format("the operand outputs/{} is missing", spec.name));
    }
  }
}

void bind_format(const Op& op, const OperandSpec& spec, const std::string& path, Tensor& tensor) {
  const std::vector<Format> declared = op.formats_of(spec);
  // Plain bytes are the operand's codes, if those can have only one format.
  if (tensor.format == Format::u8 && declared.size() == 1 && domain_of(declared[0]) == Domain::code)
    tensor.format = declared[0];
  std::vector<std::string> wanted;
  for (const Format format : declared) {
    const bool is_real = domain_of(format) == Domain::real && format != Format::f64;
    const bool is_index = domain_of(format) == Domain::index;
    if (tensor.format == format || (is_index && !is_float(tensor.format) && !is_packed(tensor.format)) ||
        (is_real && domain_of(tensor.format) == Domain::real && tensor.format != Format::f64)) {
      return;
    }
    const std::string word(is_real ? "bf16, f16 or f32" : is_index ? "an integer type" : name(format));
    if (!contains(wanted, word)) wanted.push_back(word);
  }
  throw InputError(fmt::format("{} has dtype {}, but must be {}", path, name(tensor.format), join(wanted, " or ")));
}

// Finds the form of the tensor's rank, dropping a leading batch axis of 1 if there is none.
const Form& bind_form(const Op& op, const OperandSpec& spec, const std::string& path, Capture& capture,
                      Tensor& tensor) {
  std::vector<std::string> wanted;
  for (const Index extra : {0, 1}) {
    for (const Form& form : spec.forms) {
      if (!holds(form.when, capture.params)) continue;
      if (extra == 0) wanted.push_back(to_string(op, form));
      if (tensor.rank() != std::ssize(form.axes) + extra || (extra == 1 && tensor.shape[0] != 1)) continue;
      if (extra == 1) tensor = tensor.select(0, 0);
      const auto strides = capture.strides.find(spec.name);
      if (strides != capture.strides.end() && strides->second.size() == form.axes.size() + 1) {
        strides->second.erase(strides->second.begin());
      }
      return form;
    }
  }
  throw InputError(fmt::format("{} has shape {}, but must be {}", path, to_string(tensor.shape), join(wanted, " or ")));
}

// The operands whose shapes carry an axis, for messages.
std::string carriers(const Call& call, int axis) {
  std::vector<std::string> names;
  for (int id = 0; id < std::ssize(call.op().operands); ++id) {
    const Tensor* tensor = call.output({id}) != nullptr ? call.output({id}) : call.input({id});
    if (tensor != nullptr && call.form({id}).find({axis})) {
      names.push_back(call.op().operands[id].name + " " + to_string(tensor->shape));
    }
  }
  return names.empty() ? "" : " in " + join(names, " and ");
}

std::string all_shapes(const Call& call) {
  std::vector<std::string> shapes;
  for (const auto& [name, tensor] : call.capture().inputs) shapes.push_back(name + " " + to_string(tensor.shape));
  return join(shapes, ", ");
}

}  // namespace

std::string canonical_value(const ParamSpec& param, std::string_view text) {
  std::string value = lower_case(text);
  if (value == "1.0" || value == "0.0") value.resize(1);
  if (const auto synonym = param.synonyms.find(value); synonym != param.synonyms.end()) value = synonym->second;
  // A Python caller's None means the default, except where "none" is a value.
  if (!contains(param.values, value) && (value == "none" || value == "null" || value.empty()))
    return param.values.front();
  const std::string what = "the parameter " + param.name;
  if (param.parse && !contains(param.values, value)) return param.parse(std::string(text));
  if (param.type == ParamType::word || contains(param.values, value)) {
    if (contains(param.values, value)) return value;
    throw InputError(fmt::format("{} must be one of {}, not '{}'", what, join(param.values, ", "), text));
  }
  const double number = parse_real(value, what);
  if (param.type == ParamType::real) return fmt::format("{}", number);
  if (number != std::trunc(number) || std::abs(number) > 0x1p31) {
    throw InputError(fmt::format("{} must be a 32-bit whole number, not '{}'", what, text));
  }
  return std::to_string(static_cast<Index>(number));
}

void check_rules(const Op& op, const Sizes& sizes) {
  for (int id = 0; id < std::ssize(op.axes); ++id) {
    const AxisSpec& axis = op.axes[id];
    if (axis.rule && axis.rule->nearest(sizes) != sizes[{id}]) {
      throw InputError(fmt::format("{} is {}, but must be {}; {} would do", axis.name, sizes[{id}], axis.rule->text,
                                   axis.rule->nearest(sizes)));
    }
  }
}

void resolve_automatic(const Op& op, const Sizes& sizes, Settings& params) {
  for (const ParamSpec& param : op.params) {
    std::string& value = params.at(param.name);
    if (param.automatic && value == "auto") value = fmt::format("{}", param.automatic(sizes));
  }
}

Call::Call(const Op& op, Capture capture) : Call({std::shared_ptr<const Op>(), &op}, std::move(capture)) {}

Call::Call(std::shared_ptr<const Op> op, Capture capture)
    : op_(std::move(op)),
      capture_(std::move(capture)),
      sizes_{Shape(op_->axes.size(), unknown_size)},
      forms_(op_->operands.size()) {
  check_presence(*op_, capture_);
  check_names(*op_, capture_);
  bind_params();
  sizes_.params = capture_.params;
  bind_shapes();
  const Shape in_shapes = sizes_.values;
  for (const auto& structure : op_->structures) structure->bind(*op_, capture_, sizes_, batch_);
  complete_sizes(in_shapes);
  check_rules(*op_, sizes_);
  check_indices();
  resolve_automatic(*op_, sizes_, capture_.params);
  if (op_->validate) op_->validate(*this);
  if (op_->graph) capture_.graph = op_->graph(capture_);
}

const Tensor* Call::input(Operand operand) const { return find(capture_.inputs, op()[operand].name); }
const Tensor* Call::output(Operand operand) const { return find(capture_.outputs, op()[operand].name); }

std::string Call::param_or(std::string_view name, std::string_view fallback) const {
  const auto found = capture_.params.find(name);
  return found == capture_.params.end() ? std::string(fallback) : found->second;
}

void Call::bind_params() {
  for (auto& [name, value] : capture_.params) {
    const ParamSpec* param = op().find_param(name);
    if (param == nullptr) {
      throw InputError(fmt::format("{} has no parameter '{}'; it has {}", op().name, name, names_of(op().params)));
    }
    value = canonical_value(*param, value);
  }
  for (const ParamSpec& param : op().params) {
    const bool is_absent = capture_.params.emplace(param.name, param.values.front()).second;
    if (is_absent && capture_.meta.contains("root." + param.name)) {
      throw InputError(fmt::format("{} is an attribute of the root, but parameters belong to params", param.name));
    }
  }
}

void Call::bind_shapes() {
  std::vector<std::string> sources(op().axes.size());
  for (std::size_t id = 0; id < op().operands.size(); ++id) {
    const OperandSpec& spec = op().operands[id];
    for (const auto& [group, tensors] : {std::pair{"inputs/", &capture_.inputs}, {"outputs/", &capture_.outputs}}) {
      const auto found = tensors->find(spec.name);
      if (found == tensors->end()) continue;
      Tensor& tensor = found->second;
      const std::string path = group + spec.name;
      bind_format(op(), spec, path, tensor);
      forms_[id] = &bind_form(op(), spec, path, capture_, tensor);
      for (Index position = 0; position < tensor.rank(); ++position) {
        const int axis = forms_[id]->axes[position].id;
        if (sizes_.values[axis] == unknown_size) {
          sizes_.values[axis] = tensor.shape[position];
          sources[axis] = path;
        } else if (sizes_.values[axis] != tensor.shape[position]) {
          throw InputError(fmt::format("inconsistent shapes: {} is {} in {} {}, but {} in {}", op().axes[axis].name,
                                       tensor.shape[position], path, to_string(tensor.shape), sizes_.values[axis],
                                       sources[axis]));
        }
      }
    }
    const Tensor* before = find(capture_.inputs, spec.name);
    const Tensor* after = find(capture_.outputs, spec.name);
    if (before != nullptr && after != nullptr && before->format != after->format) {
      throw InputError(fmt::format("inputs/{0} is {1}, but outputs/{0} is {2}", spec.name, name(before->format),
                                   name(after->format)));
    }
  }
}

void Call::complete_sizes(const Shape& in_shapes) {
  for (int id = 0; id < std::ssize(op().axes); ++id) {
    const AxisSpec& axis = op().axes[id];
    Index& size = sizes_.values[id];
    if (size == unknown_size && axis.infer) size = axis.infer(sizes_);
    if (axis.formula) size = axis.formula(sizes_);
    if (in_shapes[id] != unknown_size && in_shapes[id] != size) {
      throw InputError(fmt::format("inconsistent shapes: {} is {}{}, but must be {}: {}", axis.name, in_shapes[id],
                                   carriers(*this, id), size, axis.doc));
    }
    if (size < axis.min || size % axis.multiple != 0) {
      const std::string multiple = axis.multiple > 1 ? fmt::format(" and a multiple of {}", axis.multiple) : "";
      throw InputError(fmt::format("inconsistent shapes: {} ({}) is {}, but must be at least {}{}; the inputs are {}",
                                   axis.name, axis.doc, size, axis.min, multiple, all_shapes(*this)));
    }
  }
}

void Call::check_indices() const {
  for (const OperandSpec& spec : op().operands) {
    const Tensor* const tensor = find(capture_.inputs, spec.name);
    if (!spec.indexes || spec.owner != nullptr || tensor == nullptr || spec.direction == Direction::output) continue;
    for (const double position : tensor->values()) {
      if (position < 0 || position >= static_cast<double>(sizes_[*spec.indexes])) {
        throw InputError(fmt::format("inputs/{} holds {}, out of range: {} is {}", spec.name, position,
                                     op()[*spec.indexes].name, sizes_[*spec.indexes]));
      }
    }
  }
}

}  // namespace radiance
