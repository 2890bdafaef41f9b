#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "../common.hpp"
#include "radiance/core/error.hpp"

namespace radiance::ops {
namespace {

// How many channels share a scale. 0 if all do.
Index group_channels(const Settings& params) {
  const std::string& group = params.at("group");
  return group == "token" || group == "tensor" ? 0 : parse_integer(group, "group");
}

std::string parse_group(const std::string& text) {
  const Index channels = parse_integer(text, "the parameter group, if it is not token or tensor,");
  if (channels < 1 || channels > 1 << 30)
    throw InputError(fmt::format("the parameter group must be token, tensor or a count of channels, not {}", channels));
  return std::to_string(channels);
}

double power_of_two(Random& random, Index least, Index most) {
  return std::ldexp(1.0, static_cast<int>(random.between(least, most)));
}

// The unit of a group's values: its own, unless one scale serves the whole tensor.
double draw_unit(Draw& draw, bool is_shared) {
  Random shared = draw.shared.fork("unit");
  return power_of_two(is_shared ? shared : draw.random, -8, 2);
}

// Halfway between two neighbouring codes, or the input's next value on either side.
double near_midpoint(Draw& draw, Format codes, double unit) {
  const auto top = static_cast<Index>(encode(codes, largest_finite(codes)));
  const Index below = draw.random.between(0, top - 1);
  const double midpoint = unit * (decode(codes, below) + decode(codes, below + 1)) / 2;
  return draw.random.sign() * (midpoint + ulp(draw.format, midpoint) * draw.random.pick<double>({0, 0, -1, 1}));
}

// Zeros, a largest value from 1e-6 down to subnormal, or an outlier beside which the rest round to either zero.
void make_hostile(Draw& draw, std::span<double> group, double& largest) {
  const Index kind = draw.shared.fork("zeros").chance(0.1) ? 0 : draw.random.between(0, 4);
  const double factor = kind == 0   ? 0
                        : kind == 1 ? 0x1p-20 * power_of_two(draw.random, -20, 0)
                        : kind == 2 ? smallest_normal(draw.format) * power_of_two(draw.random, -4, 4)
                        : kind == 3 ? 0x1p-18
                                    : 1;
  const double kept = largest;
  for (double& value : group) value *= factor;
  if (kind == 3) largest = kept;
}

void fill_values(Draw& draw, std::span<double> row) {
  const Format codes = parse_format(draw.settings.at("codes_dtype")).value();
  const bool is_shared = draw.settings.at("group") == "tensor" || draw.settings.at("static_scale") == "yes";
  const Index channels = group_channels(draw.settings) > 0 ? group_channels(draw.settings) : std::ssize(row);
  const fills::Regime regime = fills::regime(draw);
  for (Index first = 0; first < std::ssize(row); first += channels) {
    const std::span<double> group = row.subspan(first, channels);
    const double unit = draw_unit(draw, is_shared);
    // It may lie in any lane.
    double& largest = group[draw.random.between(0, channels - 1)];
    if (regime == fills::Regime::exact) {
      // The scale comes to `unit` by either rule, so the quotients are exact and show the tie rule.
      for (double& value : group) value = near_midpoint(draw, codes, unit);
      largest = draw.random.sign() * unit * largest_finite(codes);
      continue;
    }
    for (double& value : group) value = 32 * unit * draw.random.normal();
    largest = draw.random.sign() * 32 * unit * draw.random.uniform(3.5, 30);
    if (regime == fills::Regime::hostile) make_hostile(draw, group, largest);
  }
}

// Small enough that some values pass the largest code.
void fill_static_scale(Draw& draw, std::span<double> row) {
  row[0] = draw_unit(draw, true) * (fills::regime(draw) == fills::Regime::exact ? 1 : draw.random.uniform(0.2, 1));
}

}  // namespace

Op quantize() {
  OpBuilder op("quantize", "Turns activations into 8-bit codes and their scales.",
               "scale = static_scale, or the largest |x| of the group / qmax; with ceil, the next power of two\n"
               "codes = x / scale, clamped to qmax and rounded");
  declare_dtype(op);
  op.choice({"codes_dtype", "The format of codes", {"e4m3fn", "e4m3fn", "e4m3fnuz", "i8"}});
  const Param group = op.param({.name = "group",
                                .doc = "What shares a scale: a token, the tensor, or any count of a token's channels",
                                .values = {"token", "token", "tensor", "128", "128", "32", "16"},
                                .parse = parse_group});
  const Param rule =
      op.param({"scale_rule", "How a scale follows from its group", ParamType::word, {"amax", "amax", "ceil"}});
  const Param qmax =
      op.param({"qmax", "The largest code. auto is the largest value of the format", ParamType::real, {"auto"}});
  const Axis tokens =
      op.axis({.name = "tokens", .item = "token", .doc = "rows", .max = 600000, .edges = {4, 16, 32, 128, 1024}});
  const Axis channels = op.axis({.name = "channels",
                                 .item = "channel",
                                 .doc = "K",
                                 .max = 17408,
                                 .edges = {128, 256, 320, 768, 1024, 1408, 2048, 5120},
                                 .on_edge = 0.6,
                                 .rule = AxisRule{"a multiple of group"}});
  op->axes[channels.id].rule->nearest = [=](const Sizes& s) {
    const Index size = std::max<Index>(group_channels(s.params), 1);
    return std::max(s[channels] / size * size, size);
  };
  const Axis rows = op.derived("scale_rows", "token", "tokens, or 1 if the group is the tensor",
                               [=](const Sizes& s) { return s.params.at("group") == "tensor" ? 1 : s[tokens]; });
  const Axis groups = op.derived(
      "groups", "group", "channels / group, or 1 if the group is a token or the tensor",
      [=](const Sizes& s) { return group_channels(s.params) > 0 ? s[channels] / group_channels(s.params) : 1; });
  const Axis one = op.constant("one", "entry", 1);

  const Operand x = op.input("x", "The activations", {tokens, channels}, "dtype", fill_values);
  const Operand static_scale = op.optional(op.input("static_scale", "The scale of the whole tensor, whatever the group",
                                                    {one, one}, "f32", fill_static_scale));
  op[static_scale].forms = {{{one, one}}, {{one}}, {}};
  op[static_scale].strides = Strides::dense;
  op->choices.back().values = {"no", "no", "no", "yes"};
  const Operand codes = op.output("codes", "The quantised values", {tokens, channels}, "codes_dtype");
  op[codes].saturates = true;
  const Operand scale = op.output(
      "scale", "What the codes of each group are multiplied by. Not needed with static_scale", {rows, groups}, "f32");
  op[scale].optional = true;
  op[scale].present = {"static_scale", {"no"}};
  op[scale].strides = Strides::transposed;
  op->validate = [=](const Call& call) {
    if (call.input(static_scale) == nullptr && call.output(scale) == nullptr)
      throw InputError("the operand outputs/scale is missing, and there is no inputs/static_scale");
  };
  const auto is_dynamic = [=](const Call& call) { return call.input(static_scale) == nullptr; };
  op.step({"floor-amax", "a group's largest magnitude is taken to be at least 1e-10, as vLLM has it for groups",
           is_dynamic});
  op.step({"floor-scale", "a scale is at least 1 / (512 qmax), as vLLM has it for tokens", is_dynamic});
  op.step({"lowest-code", "int8 codes are clamped to -128, not to -qmax",
           [=](const Call& call) { return !is_dynamic(call) && call.output(codes)->format == Format::i8; }});
  op->recipes = {"plain", "floor-amax", "floor-scale", "lowest-code"};
  op->preset = [](const Model& model, Index length) {
    return pinned({{"tokens", length}, {"channels", model.at("hidden")}});
  };
  return op.reference(equations([=](Equations& e, const Frame& f) {
    const double largest = f.word(qmax) == "auto" ? largest_finite(f.format(codes)) : f.real(qmax);
    const auto expect_codes = [&](Expression quotients) {
      const double lowest = f.uses("lowest-code") && f.format(codes) == Format::i8 ? -128 : -largest;
      e.expect(codes, reshape(clamp(quotients, lowest, largest), f.input(x).shape));
    };
    if (f.has(static_scale)) {
      const Expression given = reshape(e[static_scale], {1, 1});
      if (f.call().output(scale) != nullptr) e.expect(scale, expand(given, f.call().output(scale)->shape));
      return expect_codes(e[x] / given);
    }
    const Expression values = reshape(e[x], {f[tokens], f[groups], f[channels] / f[groups]});
    const Expression amax = f.word(group) == "tensor" ? max(max(abs(values)), 0) : max(abs(values));
    const Expression given = reshape(e.given(scale), amax.shape());
    Expression wanted = maximum(amax, amax.real(f.uses("floor-amax") ? 1e-10 : 0)) / largest;
    if (f.uses("floor-scale")) wanted = maximum(wanted, amax.real(1 / (512 * largest)));
    if (f.word(rule) == "ceil") wanted = binade(wanted, std::nextafter(2.0, 0.0));
    // A group of zeros may have any finite scale.
    const Expression is_zero = amax <= amax.real(0);
    e.expect(scale,
             reshape(select(minimum(is_zero, abs(given) < amax.real(HUGE_VAL)), given, wanted), {f[rows], f[groups]}));
    expect_codes(values /
                 select(is_zero, amax.real(1), f.word(rule) == "ceil" ? given : stored_scale(given, f.format(scale))));
  }));
}

}  // namespace radiance::ops
