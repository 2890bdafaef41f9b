#include "../../kernels/scaled_matrix.hpp"
#include "../../subjects/op_file.hpp"

namespace radiance::selftest {
namespace {

struct Knobs {
  Dot dot = in_lanes;
  Index fp8_interval = 0;  ///< If not 0, FP8 sums keep 13 bits, and move to f32 after so many terms.
  bool folds_scales = false;
  bool narrows_before_bias = false;
  // Faults.
  int fp8_bits = 13;
  bool narrows_scales = false;
  bool narrows_sums = false;
  bool reuses_scale_in_tail = false;
  bool flushes_codes = false;
  bool scales_bias = false;
  Index k_tile = 1;
};

struct Row {
  std::vector<float> codes, scales;
};

// A subnormal code is aligned as the smallest normal one, which is how f16 has it once the two coincide.
float on_fp8_units(const Terms& terms, const Knobs& knobs, std::pair<Format, Format> formats) {
  const auto as_f16 = [&](const float* codes, Format format) {
    std::vector<float> values(codes, codes + terms.count);
    for (float& value : values) value *= format == Format::e4m3fn ? 0x1p-8F : 1;
    return values;
  };
  const std::vector<float> left = as_f16(terms.left, formats.first), right = as_f16(terms.right, formats.second);
  const Terms shifted{left.data(), right.data(), terms.count, Format::f16};
  float total = 0;
  for (Index first = 0; first < terms.count; first += knobs.fp8_interval) {
    float sum = 0;
    for (Index i = first; i < std::min(first + knobs.fp8_interval, terms.count); i += 32) {
      sum = on_tensor_cores(shifted.part(i, 32), sum, 32, knobs.fp8_bits);
      const float unit = sum == 0 ? 1 : std::ldexp(1.0F, std::ilogb(sum) - knobs.fp8_bits);
      sum = std::trunc(sum / unit) * unit;
    }
    total += sum;
  }
  return total * (formats.first == Format::e4m3fn ? 256.0F : 1) * (formats.second == Format::e4m3fn ? 256.0F : 1);
}

std::vector<Row> rows_of(const Host& host, const Knobs& knobs, const std::string& name) {
  const ScaledMatrix matrix(host, name);
  const bool folds = knobs.folds_scales && matrix.format() == Format::e2m1x2 && host["a"].format() == Format::e4m3fn &&
                     host["b_scale"].format() == Format::e8m0;
  const auto least =
      static_cast<float>(knobs.flushes_codes && is_float(matrix.format()) ? smallest_normal(matrix.format()) : 0);
  const Index tail = matrix.columns() / 256 * 256;
  std::vector<Row> rows;
  for (Index i = 0; i < matrix.rows(); ++i) {
    auto& [codes, scales] = rows.emplace_back(Row{matrix.codes(i), matrix.per_column(name + "_scale", i, 1)});
    const float top = std::ranges::max(scales);
    for (Index k = 0; k < matrix.columns(); ++k) {
      if (matrix.format() == Format::u4x2) codes[k] -= 8;
      if (folds)
        codes[k] = static_cast<float>(round_to(Format::e4m3fn, codes[k] * (std::exchange(scales[k], top) / top)));
      if (std::abs(codes[k]) < least) codes[k] = 0;
      if (knobs.narrows_scales) scales[k] = narrowed(scales[k], Format::bf16);
      if (knobs.reuses_scale_in_tail && tail > 0 && k >= tail) scales[k] = scales[tail - 1];
    }
  }
  return rows;
}

void multiply(const Host& host, const Knobs& knobs) {
  const std::vector<Row> a = rows_of(host, knobs, "a"), b = rows_of(host, knobs, "b");
  const View out = host["out"];
  const std::vector<float> bias = host.has("bias") ? host["bias"].row() : std::vector<float>(b.size());
  const std::pair formats(host["a"].format(), host["b"].format());
  const auto is_fp8 = [](Format format) { return format == Format::e4m3fn || format == Format::e5m2; };
  const bool cuts = knobs.fp8_interval > 0 && is_fp8(formats.first) && is_fp8(formats.second);
  const Index k = host["a"].size(1);
  const auto block_of = [&](const std::string& name) {
    return ScaledMatrix(host, name).block_columns(name + "_scale");
  };
  const Index block = knobs.narrows_sums ? 16 : std::min(block_of("a"), block_of("b"));
  const float alpha = host.real("alpha");
  for (Index i = 0; i < std::ssize(a); ++i) {
    for (Index j = 0; j < std::ssize(b); ++j) {
      const Terms all_terms{a[i].codes.data(), b[j].codes.data(), k / knobs.k_tile * knobs.k_tile};
      float sum = 0;
      for (Index first = 0; first < all_terms.count; first += block) {
        const Terms terms = all_terms.part(first, block);
        sum += (cuts ? on_fp8_units(terms, knobs, formats) : knobs.dot(terms, 0)) *
               (a[i].scales[first] * b[j].scales[first]);
        sum = host.narrowed_if(knobs.narrows_sums, sum, out.format());
      }
      sum = host.narrowed_if(knobs.narrows_before_bias && host.has("bias"), sum * alpha, out.format());
      out.set({i, j}, sum + bias[j] * (knobs.scales_bias ? alpha : 1));
    }
  }
}

float with_partials(const Terms& terms, float start) { return split_in_eight(terms, start, Format::bf16); }

}  // namespace

namespace files {

void scaled_gemm(OpFile& file) {
  const Variants<Knobs> op(file, multiply);
  op.legal("hopper-promoting", {.fp8_interval = 128});
  op.legal("hopper-fast", {.fp8_interval = 1 << 20, .narrows_before_bias = true});
  op.legal("hopper-split", {.fp8_interval = 1024});
  op.legal("gfx1201", {.dot = on_rdna4, .folds_scales = true}, {.rounding = Rounding::ties_away});
  const Narrowing tiles{{"scale_layout", {"blocked", "aiter"}}};
  op.legal("scales-in-tiles", {.folds_scales = true}).kernel.serves = tiles;
  op.fault(Kind::scale, "aiter-tiles-read-as-blocked", {},
           {.launcher = [](Launch& l) { l.params["scale_layout"] = "blocked"; }})
      .kernel.serves = tiles;

  op.fault(Kind::precision, "scales-in-bf16", {.narrows_scales = true});
  op.fault(Kind::precision, "16-bit-accumulator", {.narrows_sums = true});
  op.fault(Kind::precision, "10-bit-fp8-accumulator", {.fp8_interval = 1 << 20, .fp8_bits = 10});
  op.fault(Kind::rounding, "output-truncated", {}, {.rounding = Rounding::toward_zero});
  op.fault(Kind::scale, "tail-reuses-a-scale", {.reuses_scale_in_tail = true});
  op.fault(Kind::scale, "scales-assumed-dense", {}, {.launcher = [](Launch& l) { assume_dense(l, "a_scale"); }});
  op.fault(Kind::format, "subnormal-codes-flushed", {.flushes_codes = true});
  op.fault(Kind::format, "fnuz-read-as-fn", {}, {.launcher = [](Launch& l) {
             if (l["b"].format == Format::e4m3fnuz) l.operands["b"].format = Format::e4m3fn;
           }});
  op.fault(Kind::contract, "alpha-scales-the-bias", {.scales_bias = true});
  op.fault(Kind::tail, "k-in-whole-tiles", {.k_tile = 32});
  op.fault(Kind::offset32, "offsets-in-i32", {}, {.address = elements_in_i32});

  const Narrowing ints{{"a_dtype", {"i8"}}, {"a_block", {"row"}}, {"dtype", {"bf16"}},
                       {"k", {"512"}},      {"m", {"8"}},         {"n", {"32"}}};
  op.step("narrow-partials", {.dot = with_partials}, {.k_tile = 384}).narrowing = ints;
  op.step("narrow-accumulator", {.narrows_sums = true}, {.k_tile = 24}).narrowing = {{"k", {"32", "64"}}};
  op.step("narrow-before-bias", {.narrows_before_bias = true}, {.narrows_sums = true}).narrowing = {{"bias", {"yes"}}};
  op.step("fp8-accumulator", {.fp8_interval = 1 << 20}, {.fp8_interval = 1 << 20, .fp8_bits = 9}).narrowing = {
      {"a_dtype", {"e4m3fn"}}, {"b_dtype", {"e4m3fn"}}};
  op.step("fold-scales", {.folds_scales = true}, {.folds_scales = true, .k_tile = 24}).narrowing = {
      {"a_dtype", {"e4m3fn"}}, {"b_dtype", {"e2m1x2"}}, {"values", {"hostile"}}, {"k", {"320"}}};
}

}  // namespace files
}  // namespace radiance::selftest
