#include "serving.hpp"

#include "radiance/fixtures/layout.hpp"

namespace radiance::scenario {

Case reseeded(const Case& settings, std::string_view purpose, Index key) {
  return settings.with("seed", std::to_string(Random(settings.integer("seed")).fork(purpose).fork(key).bits() >> 1));
}

void replace(const Fixture& drawn, const std::string& operand, const Tensor& tensor, Capture& capture) {
  capture.inputs[operand] = tensor;
  if (capture.outputs.contains(operand)) capture.outputs[operand] = tensor;
  capture.strides[operand] = parse_layout(drawn.settings.at(operand + ".layout")).strides(tensor.shape);
}

void keep_weights(const Op& op, const Tensors& model, Capture& capture) {
  for (auto& [name, tensor] : capture.inputs) {
    const OperandSpec& spec = op[op.find_operand(name).value()];
    const std::vector<Axis>& axes = spec.forms[0].axes;
    const bool by_token = !axes.empty() && (op[axes[0]].owner != nullptr || op[axes[0]].name == "tokens");
    if (spec.owner == nullptr && spec.direction == Direction::input && !by_token && model.contains(name))
      tensor = model.at(name);
  }
}

void convert(const Tensor& source, const Tensor& destination) {
  copy_elements(source.format == destination.format
                    ? source
                    : Tensor::from_values(destination.format, source.shape, source.values()),
                destination);
}

}  // namespace radiance::scenario
