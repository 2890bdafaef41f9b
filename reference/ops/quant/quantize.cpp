// Quantisation, alone and as the ending of another op. The scale is judged by its rule, and the codes by the kernel's
// own scale.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "../either.hpp"
#include "fills.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/scale_layout.hpp"
#include "rows.hpp"

namespace radiance::ops {
namespace {

constexpr const char* formula =
    "scale = static_scale, or by scale_rule from amax, the largest |x| of the group:\n"
    "  amax: amax / qmax;  ceil: that, up to a power of two;  nvfp4: static_scale * amax / qmax\n"
    "  floor: 2^(floor(log2(amax)) - floor(log2(qmax)));  nearest: the same with log2(amax) rounded\n"
    "  even: the same with amax first rounded to the precision of the codes, ties up\n"
    "codes = x / scale, or for nvfp4 x * static_scale / scale, clamped to qmax and rounded\n"
    "a blocked scale (i, j) is at 512 * (i / 128 * padded_columns / 4 + j / 4) + 16 * (i % 32) + 4 * (i % 128 / 32) + "
    "j "
    "% 4\n"
    "an aiter one at 256 * (i / 32 * padded_columns / 8 + j / 8) + 64 * (j % 4) + 4 * (i % 16) + 2 * (j % 8 / 4) + i % "
    "32 "
    "/ 16";

std::string parse_group(const std::string& text) {
  const Index channels = parse_integer(text, "the parameter group, if it is not token or tensor,");
  if (channels < 1 || channels > 1 << 30)
    throw InputError(fmt::format("the parameter group must be token, tensor or a count of channels, not {}", channels));
  return std::to_string(channels);
}

Index scale_rows(const Sizes& s, Axis tokens) { return s.params.at("group") == "tensor" ? 1 : s[tokens]; }
Index groups(const Sizes& s, Axis channels) {
  return group_channels(s.params) > 0 ? s[channels] / group_channels(s.params) : 1;
}

Shape stored_shape(const Sizes& s, Axis tokens, Axis channels) {
  const ScaleLayout layout = ScaleLayout::named(s.params.at("scale_layout"));
  return {round_up(scale_rows(s, tokens), layout.row_multiple), round_up(groups(s, channels), layout.column_multiple)};
}

void check_formats(const Settings& params, Format codes, std::optional<Format> scale, Index channels) {
  const std::string& rule = params.at("scale_rule");
  if (scale && (rule == "nvfp4") != (scale == Format::e4m3fn))
    throw InputError(
        fmt::format("the scale is {} and scale_rule is {}, but e4m3fn and nvfp4 go together", name(*scale), rule));
  if (scale == Format::e8m0 && rule == "amax")
    throw InputError("an e8m0 scale is a power of two, so scale_rule must be ceil, floor, even or nearest, not amax");
  if (is_packed(codes) && channels % 2 != 0)
    throw InputError(fmt::format("two codes share a byte, so channels must be even, not {}", channels));
  if (params.at("qmax") == "0") return;
  if (const double qmax = parse_real(params.at("qmax"), "qmax"); !(qmax >= 1 && qmax <= largest_finite(codes)))
    throw InputError(
        fmt::format("qmax is {}, but must be from 1 to {} for {}", qmax, largest_finite(codes), name(codes)));
}

// The formats, groups, rules and layouts that servers use together.
void tie_settings(Drawing& drawing) {
  const auto is = [&](const char* name, const char* value) { return drawing.settings.at(name) == value; };
  const auto pick = [&](const char* name, const std::vector<std::string>& values) {
    drawing.set(name, drawing.random.pick(values));
  };
  if (is("codes_dtype", "e2m1x2")) {
    pick("scale_rule", {"ceil", "floor", "even", "nearest", "nvfp4", "nvfp4"});
    pick("group", {is("scale_rule", "nvfp4") ? "16" : "32"});
    pick("static_scale", {is("scale_rule", "nvfp4") ? "yes" : "no"});
  } else if (is("static_scale", "yes") || is("codes_dtype", "i8") || !is("group", "32")) {
    pick("scale_rule", {"amax", "amax", "ceil"});
  } else {
    pick("scale_rule", {"amax", "ceil", "floor", "even"});
  }
  const bool has_blocks = is("group", "32") || is("group", "16");
  pick("scale_dtype", {is("scale_rule", "nvfp4")                 ? "e4m3fn"
                       : has_blocks && !is("scale_rule", "amax") ? "e8m0"
                                                                 : "f32"});
  pick("scale", {is("static_scale", "yes") && !is("scale_rule", "nvfp4") ? "no" : "yes"});
  if (is("scale_dtype", "f32")) pick("scale_layout", {"linear"});
  if (!is("codes_dtype", "e4m3fnuz")) pick("qmax", {"0"});
}

class Quantizer {
 public:
  Quantizer(OpBuilder& op, const TokenRows& rows, bool is_fused) : tokens_(rows.tokens), channels_(rows.channels) {
    declare_settings(op);
    declare_operands(op, rows, is_fused);
    declare_steps(op, is_fused);
  }

  void expect(Equations& e, Expression x) const {
    const Frame& f = e.frame;
    const Tensor* const stored = f.call().output(scale_);
    if (is_static(f.call())) {
      const Expression given = reshape(e[static_scale_], {1, 1});
      if (stored != nullptr) e.expect(scale_, expand(given, stored->shape));
      return expect_codes(e, x / given);
    }
    const Shape shape{scale_rows(f.call().sizes(), tokens_), groups(f.call().sizes(), channels_)};
    const Expression values = reshape(x, {f[tokens_], shape[1], -1});
    const Expression amax = f.word(group_) == "tensor" ? max(max(abs(values)), 0) : max(abs(values));
    const ScaleLayout layout = ScaleLayout::named(f.word(layout_));
    const Expression padded = layout.read(e.given(scale_));
    const Expression live_rows = slice(padded, 0, 0, shape[0]);
    const Expression given = reshape(slice(live_rows, 1, 0, shape[1]), amax.shape());
    // A group of zeros may have any finite scale, and padding may hold anything.
    const Expression is_zero = amax <= amax.real(0);
    const Expression is_free = minimum(is_zero, abs(given) < amax.real(HUGE_VAL));
    const Expression wanted = reshape(select(is_free, given, scale_of(e, amax)), shape);
    e.expect(scale_, layout.write(extended(extended(wanted, live_rows, 1), padded, 0)));
    expect_codes(e, values / select(is_zero, amax.real(1), divisor(e, given)));
  }

 private:
  void declare_settings(OpBuilder& op) {
    op.choice({"codes_dtype", "The format of codes", {"e4m3fn", "e4m3fn", "e4m3fnuz", "i8", "e2m1x2", "e2m1x2"}});
    op.choice({"scale_dtype", "The format of scale", {"f32", "e8m0", "e4m3fn"}});
    group_ = op.param({.name = "group",
                       .doc = "What shares a scale: a token, the tensor, or any count of a token's channels",
                       .values = {"token", "token", "tensor", "128", "128", "32", "16"},
                       .parse = parse_group});
    rule_ = op.param({"scale_rule",
                      "How a scale follows from its group",
                      ParamType::word,
                      {"amax", "ceil", "floor", "even", "nearest", "nvfp4"}});
    qmax_ = op.param({"qmax", "The largest code. 0 is the largest value of the format", ParamType::real, {"0", "224"}});
    layout_ = op.param({"scale_layout",
                        "The order of the scales. Their padding may hold anything",
                        ParamType::word,
                        {"linear", "linear", "blocked", "aiter"}});
    op->axes[channels_.id].rule = {"a multiple of group", [channels = channels_](const Sizes& s) {
                                     const Index size = std::max<Index>(group_channels(s.params), 1);
                                     return std::max(s[channels] / size * size, size);
                                   }};
  }

  void declare_operands(OpBuilder& op, const TokenRows& rows, bool is_fused) {
    const Axis code_columns = declare_tied_axis(
        op, rows,
        {.name = "code_columns", .item = "column", .doc = "channels, or half as many if two codes share a byte"},
        [=](const Settings& settings, const Sizes& s) {
          const Format codes = codes_format(settings);
          check_formats(settings, codes, parse_format(settings.at("scale_dtype")), s[rows.channels]);
          const bool is_static = settings.at("static_scale") == "yes" && settings.at("scale_rule") != "nvfp4";
          if (is_static != (settings.at("scale") == "no"))
            throw InputError("a case has scale=no just if it has static_scale=yes and a scale_rule other than nvfp4");
          return s[rows.channels] / (is_packed(codes) ? 2 : 1);
        },
        tie_settings);
    const Axis linear_rows = op.derived("scale_rows", "token", "tokens, or 1 if the group is the tensor",
                                        [=](const Sizes& s) { return scale_rows(s, rows.tokens); });
    const Axis linear_columns = op.derived("groups", "group", "channels / group, or 1 for a token or the tensor",
                                           [=](const Sizes& s) { return groups(s, rows.channels); });
    // Tiles mix the tokens, so these two are not derived: a cut of the tokens must not cut them.
    const auto padded = [&](const char* name, const char* item, const char* doc, int axis) {
      return declare_tied_axis(
          op, rows, {.name = name, .item = item, .doc = doc, .infer = [](const Sizes&) { return 1; }},
          [=](const Settings&, const Sizes& s) { return stored_shape(s, rows.tokens, rows.channels)[axis]; });
    };
    const Axis padded_rows = padded("padded_rows", "row", "scale_rows, up to a multiple of 128, or for aiter 256", 0);
    const Axis padded_columns = padded("padded_columns", "column", "groups, up to a multiple of 4, or for aiter 8", 1);
    const Axis one = op.constant("one", "entry", 1);

    static_scale_ = op.optional(
        op.input("static_scale", "The scale of the whole tensor, whatever the group. For nvfp4, the global scale",
                 {one, one}, "f32", fill_static_scale(is_fused)));
    op[static_scale_].forms = {{{one, one}}, {{one}}, {}};
    op[static_scale_].strides = Strides::dense;
    op->choices.back().values = {"no", "no", "no", "yes"};
    codes_ = op.output("codes", "The quantised values", {tokens_, code_columns}, "codes_dtype");
    op[codes_].saturates = true;
    scale_ = op.output("scale", "What the codes of each group are multiplied by. Not needed if it is static", {},
                       "scale_dtype");
    op[scale_].forms = {{{linear_rows, linear_columns}, {"scale_layout", {"linear"}}},
                        {{padded_rows, padded_columns}, {"scale_layout", {"blocked", "aiter"}}}};
    op[scale_].optional = op[scale_].saturates = true;
    op[scale_].present = {"scale", {"yes"}};
    op.choice({"scale", "Whether the case has this operand", {"yes", "no"}});
    op[scale_].strides = Strides::transposed;
    op->validate = [*this, earlier = op->validate](const Call& call) {
      if (earlier) earlier(call);
      validate(call);
    };
  }

  void declare_steps(OpBuilder& op, bool is_fused) const {
    // A floor can explain only a scale that is about as small as it makes one, unless a global scale moved it.
    const auto has_scale_under = [*this](double limit) {
      return [*this, limit](const Call& call) {
        if (call.output(scale_) != nullptr && call.output(scale_)->format == Format::e4m3fn) return true;
        if (is_static(call)) return false;
        const Balls scales = load(cut(*call.output(scale_), scale_(all, all)));
        return std::ranges::any_of(std::span(scales.mid, scales.size()),
                                   [least = limit / qmax(call)](double scale) { return scale < least; });
      };
    };
    op.step({"floor-amax", "a group's largest magnitude has a floor from 1e-12, as in torchao, to 1e-10, as in vLLM",
             has_scale_under(4e-10)});
    op.step({"floor-scale", "a scale is at least 1 / (512 qmax), as vLLM has it for tokens", has_scale_under(0x1p-7)});
    op.step({"lowest-code", "int8 codes are clamped to -128, not to -qmax",
             [*this](const Call& call) { return is_static(call) && call.output(codes_)->format == Format::i8; }});
    op->recipes = combined_recipes(op->recipes, {"plain", "floor-amax", "floor-scale", "lowest-code"});
    if (is_fused) return;
    op.step({"high-floor-amax", "a group's largest magnitude is taken to be at least 1e-8, as in libr4d",
             has_scale_under(4e-8)});
    op->recipes.emplace_back("high-floor-amax");
  }

  bool is_static(const Call& call) const {
    return call.input(static_scale_) != nullptr && call.param_or("scale_rule", "") != "nvfp4";
  }

  double qmax(const Call& call) const {
    const std::string text = call.param_or("qmax", "");
    return text == "0" ? largest_finite(call.output(codes_)->format) : parse_real(text, "qmax");
  }

  void validate(const Call& call) const {
    const Tensor& codes = *call.output(codes_);
    const Tensor* const scale = call.output(scale_);
    const Index channels = call.sizes()[channels_];
    if (scale == nullptr && !is_static(call))
      throw InputError("the operand outputs/scale is missing, and no inputs/static_scale takes its place");
    check_formats(call.capture().params, codes.format, is_static(call) ? std::nullopt : std::optional(scale->format),
                  channels);
    if (const Shape shape = stored_shape(call.sizes(), tokens_, channels_); scale != nullptr && scale->shape != shape)
      throw InputError(fmt::format("inconsistent shapes: outputs/scale is {}, but its layout needs {}",
                                   to_string(scale->shape), to_string(shape)));
    if (const Index columns = channels / (is_packed(codes.format) ? 2 : 1); codes.shape[1] != columns)
      throw InputError(
          fmt::format("inconsistent shapes: outputs/codes is {} {}, but rows of {} channels need {} columns",
                      name(codes.format), to_string(codes.shape), channels, columns));
  }

  Expression scale_of(Equations& e, Expression amax) const {
    const Frame& f = e.frame;
    const std::string& rule = f.word(rule_);
    const double largest = qmax(f.call());
    if (f.uses("floor-amax")) amax = either(maximum(amax, amax.real(1e-12)), maximum(amax, amax.real(1e-10)));
    if (f.uses("high-floor-amax")) amax = maximum(amax, amax.real(1e-8));
    if (f.uses("floor-scale")) amax = maximum(amax, amax.real(0x1p-9));
    if (rule == "amax") return amax / largest;
    if (rule == "nvfp4") return amax / largest * global_scale(e);
    // Some kernels take ceil(log2(s)) in f32, where 2 ULPs of a logarithm below 128 move s by under 2^-16 of itself.
    if (rule == "ceil")
      return binade(convert(Kind::may_round, amax / largest, Format::f32, 0x1p-16), std::nextafter(2.0, 0.0));
    const double next_binade_from = rule == "floor"  ? 2
                                    : rule == "even" ? 2 - ulp(f.format(codes_), 1) / 2 - 0x1p-40
                                                     : std::numbers::sqrt2;
    return binade(amax, 2 / next_binade_from) * std::ldexp(1.0, -std::ilogb(largest));
  }

  Expression global_scale(Equations& e) const {
    return e.frame.has(static_scale_) ? reshape(e[static_scale_], {1, 1}) : constant(e.graph, 1, false);
  }

  // vLLM's nvfp4 multiplies by rcp(scale * rcp(global)), which two divisions cover.
  Expression divisor(Equations& e, Expression given) const {
    const std::string& rule = e.frame.word(rule_);
    if (rule == "nvfp4") return given / global_scale(e);
    return rule == "amax" ? stored_scale(given, e.frame.format(scale_)) : given;
  }

  // `part`, and then the rest of `whole` along the axis.
  static Expression extended(Expression part, Expression whole, Index axis) {
    const Index count = part.extent(axis);
    if (count == whole.extent(axis)) return part;
    return concatenate({part, slice(whole, axis, count, whole.extent(axis) - count)}, axis);
  }

  void expect_codes(Equations& e, Expression quotients) const {
    const Tensor& codes = *e.frame.call().output(codes_);
    const double largest = qmax(e.frame.call());
    const bool is_i8 = codes.format == Format::i8;
    Shape shape = codes.shape;
    if (is_packed(codes.format)) shape.push_back(2);
    // The output's own rounding saturates at the end of a float format.
    if (is_i8 || largest < largest_finite(codes.format))
      quotients = clamp(quotients, is_i8 && e.frame.uses("lowest-code") ? -128 : -largest, largest);
    e.expect(codes_, reshape(quotients, shape));
  }

  Axis tokens_, channels_;
  Param group_, rule_, qmax_, layout_;
  Operand static_scale_, codes_, scale_;
};

}  // namespace

Op quantize() {
  OpBuilder op("quantize", "Turns activations into 8-bit or 4-bit codes and their scales.", formula);
  const TokenRows rows = declare_token_rows(op);
  const Operand x = op.input("x", "The activations", {rows.tokens, rows.channels}, "dtype", fill_quantized_values);
  const Quantizer quantizer(op, rows, false);
  op->preset = [](const Model& model, Index length) {
    return pinned({{"tokens", length}, {"channels", model.at("hidden")}});
  };
  return op.reference(equations([=](Equations& e, const Frame&) { quantizer.expect(e, e[x]); }));
}

Op with_quantized_output(OpBuilder op, const TokenRows& rows, Operand source) {
  op->formula += "\ncodes, scale = quantize(out)";
  op.step({"narrow-before-quantize", "the result is rounded to the format of the activations before it is quantised"});
  op->recipes = combined_recipes(op->recipes, {"narrow-before-quantize", "plain"});
  const Quantizer quantizer(op, rows, true);
  const Operand out =
      op.optional(op.output("out", "The result before it is quantised", {rows.tokens, rows.channels}, "dtype"));
  // A fusion is there to spare that store.
  op->preset = [plain = op->preset](const Model& model, Index length) {
    Narrowing pins = plain(model, length);
    if (!pins.empty()) pins["out"] = {"no"};
    return pins;
  };
  return op.reference(equations([=](Equations& e, const Frame& f) {
    const Expression value = rows.value(e);
    if (f.call().output(out) != nullptr) e.expect(out, value);
    quantizer.expect(e, e.narrow_if("narrow-before-quantize", value, f.format(source)));
  }));
}

}  // namespace radiance::ops
