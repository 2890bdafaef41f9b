#include "rmsnorm.hpp"

#include "../quant/rows.hpp"
#include "radiance/core/error.hpp"

namespace radiance::ops {
namespace {

// Beside an offset, weights are small. Near 2^-8 a sum in 16 bits loses most of them.
void fill_weight(Draw& draw, std::span<double> row) {
  const bool has_offset = parse_real(draw.settings.at("weight_offset"), "weight_offset") != 0;
  fills::weight(has_offset ? draw.operand.pick<double>({0x1p-8, 0x1p-2}) : 1)(draw, row);
}

struct Normalized {
  TokenRows rows;
  Operand x;
};

Normalized declare_normalized(OpBuilder& op) {
  op->formula =
      "h = x + residual;  residual = h\n"
      "out = h / sqrt(mean(h * h) + eps) * (weight_offset + weight)";
  TokenRows rows = declare_token_rows(op);
  const std::vector axes{rows.tokens, rows.channels};
  const Operand x = op.input("x", "The activations", axes, "dtype", fills::activation());
  const RmsNorm norm(op);
  const Operand weight = RmsNorm::declare_weight(op, "weight", rows.channels);
  const Operand residual = op.optional(op.in_place("residual", "The running sum", axes, "dtype", fills::activation()));
  op.step({"narrow-residual", "the norm is taken of h as it is stored, not of the f32 sum",
           [=](const Call& call) { return call.input(residual) != nullptr; }});
  op->recipes = combined_recipes({"plain", "narrow-residual"}, {"plain", "narrow-normalized"});
  op->preset = [](const Model& model, Index length) {
    return pinned({{"tokens", length}, {"channels", model.at("hidden")}}, RmsNorm::preset(model));
  };
  rows.value = [=](Equations& e) {
    const Frame& f = e.frame;
    if (!f.has(residual)) return norm(e, e[x], weight, f.format(x));
    const Expression h = e[x] + e[residual];
    e.expect(residual, h);
    return norm(e, e.narrow_if("narrow-residual", h, f.format(residual)), weight, f.format(x));
  };
  return {rows, x};
}

}  // namespace

RmsNorm::RmsNorm(OpBuilder& op)
    : eps_(op.param({"eps", "Added inside the root", ParamType::real, {"1e-06", "1e-06", "1e-05", "0.0123"}})),
      offset_(op.param({"weight_offset", "Added to the weight, in f32", ParamType::real, {"0", "1"}})) {
  op.choice({"weight_dtype", "The format of the weights", {"dtype", "dtype", "f32"}});
  op.step({"narrow-normalized", "the row is rounded to the format of the activations before the weight is applied"});
}

Operand RmsNorm::declare_weight(OpBuilder& op, const std::string& name, Axis channels) {
  return op.input(name, "The gain of each channel", {channels}, "weight_dtype", fill_weight);
}

Settings RmsNorm::preset(const Model& model) {
  return {{"weight_offset", std::to_string(model.at("norm_weight_offset"))}, {"weight_dtype", "dtype"}};
}

Expression RmsNorm::operator()(Equations& e, Expression rows, Operand weight, Format format) const {
  const double offset = e.frame.real(offset_);
  const Expression normalized = rows * rsqrt(mean(rows * rows) + e.frame.real(eps_));
  return e.narrow_if("narrow-normalized", normalized, format) * (offset == 0 ? e[weight] : e[weight] + offset);
}

Op rmsnorm() {
  OpBuilder op("rmsnorm", "RMS norm, after an optional residual sum.", "");
  const Normalized normalized = declare_normalized(op);
  const Axis heads =
      op.axis({.name = "heads",
               .item = "head",
               .doc = "rows of a token. Only a kernel that declares more than 1 gets operands of three axes",
               .infer = [](const Sizes&) { return 1; }});
  op->preset = [flat = op->preset](const Model& model, Index length) {
    Narrowing settings = flat(model, length);
    settings["heads"] = {"1"};
    return settings;
  };
  op->validate = [](const Call& call) {
    for (const auto& [name, tensor] : call.capture().outputs) {
      if (tensor.shape != call.capture().inputs.at("x").shape)
        throw InputError("inconsistent shapes: outputs/" + name + " is " + to_string(tensor.shape) +
                         ", unlike inputs/x");
    }
  };
  // It does not propagate NaN: where a residual overflows, the rest of its row is rightly 0.
  Op result = with_output(op, normalized.rows);
  const auto [tokens, channels] = std::pair(normalized.rows.tokens, normalized.rows.channels);
  for (OperandSpec& spec : result.operands) {
    if (spec.name != "weight") spec.forms = {{{tokens, channels}, {"heads", {"1"}}}, {{tokens, heads, channels}}};
  }
  return result;
}

Op rmsnorm_quant() {
  OpBuilder op("rmsnorm_quant", "rmsnorm, then quantize.", "");
  const Normalized normalized = declare_normalized(op);
  return with_quantized_output(op, normalized.rows, normalized.x);
}

}  // namespace radiance::ops
