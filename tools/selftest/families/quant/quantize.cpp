#include "quantize.hpp"

#include "../../kernels/scaled_matrix.hpp"

namespace radiance::selftest {
namespace {

float scale_by_rule(const Host& host, float amax, float qmax, float global, const QuantKnobs& knobs) {
  const std::string& rule = host.word("scale_rule");
  amax = std::max({amax, knobs.least_amax, knobs.floors_scale ? 1.0F / 512 : 0});
  if (amax == 0) return knobs.guards_zero ? 1 : 0;
  const float ratio = knobs.multiplies_by_reciprocal ? amax * (1 / qmax) : amax / qmax;
  if (rule == "amax") return ratio;
  if (rule == "nvfp4")
    return static_cast<float>(round_to(Format::e4m3fn, std::min(global * ratio, 448.0F), host.habits.rounding));
  int exponent = 0;
  const float fraction = std::frexp(rule == "ceil" ? ratio : amax, &exponent);
  if (rule == "ceil" && knobs.takes_logarithm) return std::exp2(std::max(std::ceil(std::log2(ratio)), -127.0F));
  const float half_step = std::ldexp(1.0F, -2 - info(host["codes"].format()).mantissa_bits);
  const bool goes_up = rule == "ceil"      ? fraction > 0.5F
                       : rule == "even"    ? fraction >= 1 - half_step
                       : rule == "nearest" ? fraction > std::sqrt(0.5)
                                           : false;
  exponent += (goes_up ? 0 : -1) - (rule == "ceil" ? 0 : std::ilogb(qmax));
  return std::ldexp(1.0F, ratio == 0 ? -127 : std::max(exponent, -127));
}

void write_scale(const Host& host, Index i, Index j, Index groups, float value, const QuantKnobs& knobs) {
  const View scale = host["scale"];
  const Index columns = scale.size(1);
  const std::string& layout = host.word("scale_layout");
  const Index offset = scale_offset(layout, i, j, knobs.ignores_column_padding ? groups : columns);
  scale.set({offset / columns, offset % columns}, value);
}

float largest_magnitude(std::span<const float> group, const QuantKnobs& knobs) {
  float amax = 0;
  for (const float value : group.first(std::min(std::ssize(group), knobs.amax_lanes)))
    amax = std::max(amax, knobs.ignores_negatives ? value : std::abs(value));
  return amax;
}

float quotient(float value, float scale, float low, float high, const QuantKnobs& knobs) {
  if (knobs.guards_zero && value == 0) return 0;
  if (knobs.narrows_scale) scale = narrowed(scale, Format::bf16);
  value = knobs.multiplies_by_reciprocal ? value * (1 / scale) : value / scale;
  if (knobs.narrows_quotient) value = narrowed(value, Format::bf16);
  return knobs.clamps ? std::clamp(value, low, high) : value;
}

struct Knobs {
  QuantKnobs quant;
};

void quantize_input(const Host& host, const Knobs& knobs) {
  const View x = host["x"];
  Rows rows;
  for (Index token = 0; token < x.size(0); ++token) rows.push_back(x.row({token}));
  write_quantized(host, rows, knobs.quant);
}

}  // namespace

void write_quantized(const Host& host, const Rows& rows, const QuantKnobs& knobs) {
  const View codes = host["codes"];
  const std::string& group = host.word("group");
  const Index channels = codes.size(1);
  const Index size = group == "token" || group == "tensor" ? channels : host.integer("group");
  const float qmax = host.word("qmax") == "0" ? static_cast<float>(largest_finite(codes.format())) : host.real("qmax");
  const float lowest = knobs.uses_lowest_code && codes.format() == Format::i8 ? -128 : -qmax;
  const float given = host.has("static_scale") ? host["static_scale"]() : 1;
  const bool is_nvfp4 = host.word("scale_rule") == "nvfp4";
  const bool is_static = host.has("static_scale") && !is_nvfp4;
  const Index swap = knobs.swaps_nibbles && is_packed(codes.format()) ? 1 : 0;
  float shared = 0;
  for (Index i = 0; group == "tensor" && i < std::ssize(rows); ++i)
    shared = std::max(shared, largest_magnitude(rows[i], knobs));
  for (Index i = 0; i < std::ssize(rows); ++i) {
    for (Index first = 0; first < channels; first += size) {
      const float amax = std::max(shared, largest_magnitude(std::span(rows[i]).subspan(first, size), knobs));
      const float scale = is_static ? given : scale_by_rule(host, amax, qmax, given, knobs);
      if (!is_static) write_scale(host, group == "tensor" ? 0 : i, first / size, channels / size, scale, knobs);
      for (Index j = first; j < first + size; ++j)
        codes.set({i, j ^ swap}, quotient(rows[i][j], is_nvfp4 ? scale / given : scale, lowest, qmax, knobs));
    }
  }
}

void write_rows(const View& out, const Rows& rows) {
  for (Index token = 0; token < std::ssize(rows); ++token) out.set_row({token}, rows[token]);
}

void write_fused(const Host& host, Rows rows, Format activations, bool narrows, const QuantKnobs& knobs) {
  if (host.has("out")) write_rows(host["out"], rows);
  for (std::vector<float>& row : rows) {
    for (float& value : row) value = host.narrowed_if(narrows, value, activations);
  }
  write_quantized(host, rows, knobs);
}

namespace files {

void quantize(OpFile& file) {
  const Variants<Knobs> op(file, quantize_input);
  op.legal("vllm", {{.least_amax = 1e-10F, .multiplies_by_reciprocal = true, .takes_logarithm = true}});
  op.legal("floored-and-ties-away", {{.floors_scale = true}}, {.rounding = Rounding::ties_away});

  op.fault(Kind::rounding, "truncated", {}, {.rounding = Rounding::toward_zero});
  op.fault(Kind::rounding, "rounded-twice", {{.narrows_quotient = true}});
  op.fault(Kind::precision, "scale-through-bf16", {{.narrows_scale = true}});
  op.fault(Kind::zero, "zero-group-divides-by-zero", {{.guards_zero = false}});
  op.fault(Kind::zero, "floor-too-high", {{.least_amax = 1e-6F}});
  op.fault(Kind::range, "no-clamp", {{.clamps = false}});
  op.fault(Kind::format, "nibbles-swapped", {{.swaps_nibbles = true}});
  op.fault(Kind::format, "fnuz-written-as-fn", {}, {.launcher = [](Launch& launch) {
             Format& format = launch.operands["codes"].format;
             if (format == Format::e4m3fnuz) format = Format::e4m3fn;
           }});
  op.fault(Kind::scale, "maximum-without-abs", {{.ignores_negatives = true}});
  op.fault(Kind::scale, "tiles-of-scales-not-padded", {{.ignores_column_padding = true}});
  op.fault(Kind::wave, "maximum-of-one-wave", {{.amax_lanes = 64}});
  op.fault(Kind::contract, "ceil-taken-as-floor", {}, {.launcher = [](Launch& launch) {
             if (launch.word("scale_rule") == "ceil") launch.params["scale_rule"] = "floor";
           }});
  op.fault(Kind::contract, "qmax-ignored", {}, {.launcher = [](Launch& launch) { launch.params["qmax"] = "0"; }});
  op.fault(Kind::stride, "codes-assumed-dense", {}, {.launcher = [](Launch& l) { assume_dense(l, "codes"); }});
  op.fault(Kind::offset32, "offsets-in-i32", {}, {.address = elements_in_i32});

  add_quantizer_steps(op);
  op.step("high-floor-amax", {{.least_amax = 1e-8F}}, {{.least_amax = 1e-4F}}).narrowing =
      file.trials.front().narrowing;
}

}  // namespace files
}  // namespace radiance::selftest
