#pragma once

#include "radiance/core/batch.hpp"
#include "radiance/core/capture.hpp"

namespace radiance {

/// A capture that was checked against its op: shapes agree, indices are in range, and every parameter has a value.
class Call {
 public:
  /// Throws an InputError that names the operand and the cause.
  Call(const Op& op, Capture capture);
  /// Keeps the op alive for as long as the call or a copy of it.
  Call(std::shared_ptr<const Op> op, Capture capture);

  /// Another call of the same op.
  Call with(Capture capture) const { return {op_, std::move(capture)}; }

  const Op& op() const { return *op_; }
  const Capture& capture() const { return capture_; }
  const Sizes& sizes() const { return sizes_; }
  const Batch& batch() const { return batch_; }

  /// Null if absent. For an output, `input` gives its earlier contents.
  const Tensor* input(Operand operand) const;
  const Tensor* output(Operand operand) const;
  const Form& form(Operand operand) const { return *forms_[operand.id]; }
  Shape shape(Operand operand) const { return shape_of(form(operand), sizes_); }
  /// The parameter's value, or `fallback` if the op has no such parameter.
  std::string param_or(std::string_view name, std::string_view fallback) const;

 private:
  void bind_params();
  void bind_shapes();
  void complete_sizes(const Shape& in_shapes);
  void check_indices() const;

  std::shared_ptr<const Op> op_;
  Capture capture_;
  Sizes sizes_;
  Batch batch_;
  std::vector<const Form*> forms_;
};

/// The size of an axis that is in no shape, until something else gives it one.
inline constexpr Index unknown_size = -1;
/// Throws an InputError if an axis breaks its rule.
void check_rules(const Op& op, const Sizes& sizes);

/// The canonical text of a parameter's value. Throws an InputError if it is not one that the parameter can take.
std::string canonical_value(const ParamSpec& param, std::string_view text);
/// Replaces each "auto" by the number that it stands for.
void resolve_automatic(const Op& op, const Sizes& sizes, Settings& params);

}  // namespace radiance
