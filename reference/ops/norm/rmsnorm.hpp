#pragma once

#include "../common.hpp"

namespace radiance::ops {

/// An RMS norm along the last axis, with its parameters and the step narrow-normalized.
class RmsNorm {
 public:
  explicit RmsNorm(OpBuilder& op);

  static Operand declare_weight(OpBuilder& op, const std::string& name, Axis channels);
  static Settings preset(const Model& model);
  /// `format` is that of the activations.
  Expression operator()(Equations& e, Expression rows, Operand weight, Format format) const;

 private:
  Param eps_, offset_;
};

}  // namespace radiance::ops
