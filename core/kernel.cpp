#include "radiance/core/kernel.hpp"

#include "radiance/core/error.hpp"

namespace radiance {

std::vector<std::string> law::all() { return {rerun, graph, layout, padding, batch, split}; }

const Tensor* Launch::find(std::string_view operand) const {
  const auto found = operands.find(operand);
  return found == operands.end() ? nullptr : &found->second;
}

const Tensor& Launch::operator[](std::string_view operand) const {
  if (const Tensor* tensor = find(operand)) return *tensor;
  throw std::out_of_range("the launch has no operand '" + std::string(operand) + "'");
}

const std::string& Launch::word(std::string_view param) const {
  const auto found = params.find(param);
  if (found == params.end()) throw std::out_of_range("the launch has no parameter '" + std::string(param) + "'");
  return found->second;
}

Index Launch::integer(std::string_view param) const { return parse_integer(word(param), param); }
double Launch::real(std::string_view param) const { return parse_real(word(param), param); }

}  // namespace radiance
