// Products of dequantised factors are exact in fp64, so these are long sums like those of skinny_gemm.
#include <algorithm>
#include <cmath>

#include "../common.hpp"
#include "radiance/reference/fp8_accumulator.hpp"
#include "radiance/reference/quantised.hpp"

namespace radiance::ops {
namespace {

constexpr double flushed = 0x1p-126;

struct Gemm {
  Axis m, n, k;
  Operand bias, out;

  explicit Gemm(OpBuilder& op) {
    declare_dtype(op, false);
    m = op.axis({.name = "m", .item = "token", .doc = "tokens", .max = 4200, .edges = {2, 8, 16, 32, 64, 128, 1024}});
    n = op.axis({.name = "n",
                 .item = "feature",
                 .doc = "output features",
                 .max = 8200,
                 .edges = {16, 32, 48, 128, 256, 320, 384},
                 .on_edge = 0.6});
    k = op.axis({.name = "k",
                 .item = "input",
                 .doc = "input features",
                 .max = 17408,
                 .edges = {32, 128, 256, 320, 384, 768, 1408, 2048, 5120, 12800},
                 .on_edge = 0.6});
  }

  void declare_output(OpBuilder& op) {
    bias = op.optional(op.input("bias", "Added in f32", {n}, "dtype", fills::moderate()));
    out = op.output("out", "The products", {m, n}, "dtype");
    declare_accumulation(op);
    op.step({"narrow-before-bias", "the product is rounded to the output's format before the bias is added",
             [bias = bias](const Call& call) { return call.input(bias) != nullptr; }});
    op->work = [*this](const Sizes& s) { return s[m] * s[n] * s[k] / 16; };
    op->preset = [](const Model& model, Index tokens) {
      return pinned(
          {{"m", std::min<Index>(tokens, 512)}, {"n", model.at("out_features")}, {"k", model.at("in_features")}},
          {{"bias", "no"}});
    };
  }

  using Tiles = std::function<void(Frame&, Span tokens, Span features)>;
  void for_tiles(Frame& frame, const Tiles& visit) const {
    constexpr Index tile_tokens = 128;
    constexpr Index tokens_in_focus = 16;
    // Each tile decodes its tokens anew.
    const Index tile_features = frame[m] > 64 ? 128 : 64;
    const Index tiles = ceil_div(frame[n], tile_features);
    // A failing call is judged dozens of times in focus, for which a few of a tile's tokens are enough.
    const std::optional<Focus>& focus = frame.variation().focus;
    if (focus && focus->index.size() == 2 && frame[m] > 64) {
      const Index first = std::min(focus->index[0], frame[m] - tokens_in_focus);
      return frame.parallel(1, [&](Frame& f, Index) {
        visit(f, {first, tokens_in_focus}, piece(focus->index[1] / tile_features, tile_features, f[n]));
      });
    }
    frame.parallel(ceil_div(frame[m], tile_tokens) * tiles, [&](Frame& f, Index task) {
      visit(f, piece(task / tiles, tile_tokens, f[m]), piece(task % tiles, tile_features, f[n]));
    });
  }

  // A small call gains nothing from a first pass, and keeps its exact figures.
  bool may_screen(const Frame& f) const {
    const Accumulation sums = accumulation(f, f.format(out));
    return f.effort() == Effort::screen && f[n] * f[k] >= 1 << 18 && !sums.partials && !sums.accumulator &&
           !(f.has(bias) && f.uses("narrow-before-bias"));
  }

  bool settle(Frame& f, Span tokens, Span features, const ScaledTile& left, const ScaledTile& right) const {
    const Region region = out(tokens, features);
    const std::optional<Screen> found = screen_rough_dots(left, right, f.has(bias) ? f.load(bias(features)) : Balls(),
                                                          f.observed(region), f.rounding(out));
    if (found) f.settle(region, *found, {.is_statistical = true, .is_rough = true});
    return found.has_value();
  }

  // A term meets up to four more roundings as its scales are applied, which count as so many more terms. The product of
  // the scales may be flushed before it meets the codes, whose products are at most `largest_term`.
  void expect(Frame& f, Span tokens, Span features, LongDot& dot, double largest_term,
              const std::optional<Fp8Accumulator>& losses = {}) const {
    Balls nothing = Balls::allocate(1, 1);
    nothing.mid[0] = 0;
    nothing.radius[0] = flushed * largest_term * static_cast<double>(f[k]) / 4;
    nothing.grain = HUGE_VAL;
    for (int rounding = 0; rounding < 4; ++rounding) dot.add_term(nothing);
    const bool narrows = f.has(bias) && f.uses("narrow-before-bias");
    if (f.has(bias) && !narrows) dot.add_term(f.load(bias(features)));
    const Balls total = dot.total();
    if (losses) losses->widen(total);
    const auto finish = [&](const Balls& sums) { return f.narrow(sums, f.format(out)) + f.load(bias(features)); };
    f.expect(out(tokens, features), narrows ? through_each_radius(total, finish) : total);
  }
};

// A scale below the normal f32 values may be read as zero.
Balls dequantised(const Balls& codes, const Balls& scales) {
  const Index count = codes.size();
  Index tiny = 0;
  Balls values = Balls::allocate(codes.rows, codes.columns, 1);
#pragma omp simd reduction(+ : tiny)
  for (Index i = 0; i < count; ++i) {
    values.mid[i] = codes.mid[i] * scales.mid[i];
    tiny += (std::abs(scales.mid[i]) < flushed) & (scales.mid[i] != 0) ? 1 : 0;
  }
  values.grain = tiny == 0 ? common_grain(values) : 0;
  if (tiny == 0) return values;
  const Balls lost = Balls::allocate(codes.rows, codes.columns, 1);
  for (Index i = 0; i < count; ++i) lost.mid[i] = std::abs(scales.mid[i]) < flushed ? values.mid[i] : 0;
  return widened(values, lost);
}

// What each value loses as an e4m3 multiple of the largest scale of its row.
Balls folded(const Balls& values, const std::vector<double>& largest_scales) {
  const Balls lost = Balls::allocate(values.rows, values.columns, 1);
  for (Index i = 0; i < values.size(); ++i) {
    const double top = largest_scales[i / values.columns];
    lost.mid[i] = values.mid[i] - round_to(Format::e4m3fn, values.mid[i] / top) * top;
  }
  return std::count(lost.mid, lost.mid + lost.size(), 0.0) == lost.size() ? values : widened(values, lost);
}

std::vector<double> largest_of_rows(const Balls& scales) {
  std::vector<double> largest;
  for (const double* row = scales.mid; row != scales.mid + scales.size(); row += scales.columns)
    largest.push_back(*std::max_element(row, row + scales.columns));
  return largest;
}

bool is_fp8(Format format) { return format == Format::e4m3fn || format == Format::e5m2; }

Settings scheme(const char* a, const char* a_block, const char* a_scale, const char* b, const char* b_block,
                const char* b_scale) {
  return {{"a_dtype", a}, {"a_block", a_block}, {"a_scale_dtype", a_scale},
          {"b_dtype", b}, {"b_block", b_block}, {"b_scale_dtype", b_scale}};
}

std::vector<Settings> scaled_schemes() {
  std::vector<Settings> schemes;
  for (const char* codes : {"e4m3fn", "e4m3fn", "i8", "e4m3fnuz"}) {
    schemes.push_back(scheme(codes, "tensor", "f32", codes, "tensor", "f32"));
    schemes.push_back(scheme(codes, "row", "f32", codes, "row", "f32"));
    schemes.push_back(scheme(codes, "1x128", "f32", codes, "128x128", "f32"));
  }
  schemes.insert(schemes.end(), {scheme("e4m3fn", "row", "f32", "e4m3fn", "tensor", "f32"),
                                 scheme("e5m2", "tensor", "f32", "e4m3fn", "tensor", "f32"),
                                 scheme("e4m3fn", "tensor", "f32", "e5m2", "tensor", "f32"),
                                 scheme("i8", "row", "f32", "u4x2", "1x128", "f32"),
                                 scheme("e4m3fn", "1x64", "f32", "e4m3fn", "1x64", "f32"),
                                 scheme("e4m3fn", "1x32", "e8m0", "e4m3fn", "1x32", "e8m0"),
                                 scheme("e2m1x2", "1x32", "e8m0", "e2m1x2", "1x32", "e8m0")});
  schemes.insert(schemes.end(), 3, scheme("e4m3fn", "row", "f32", "e2m1x2", "1x32", "e8m0"));
  schemes.insert(schemes.end(), 2, scheme("e2m1x2", "1x16", "e4m3fn", "e2m1x2", "1x16", "e4m3fn"));
  return schemes;
}

}  // namespace

Op scaled_gemm() {
  OpBuilder op("scaled_gemm", "A linear layer on codes with scales: FP8, int8, int4, MXFP4 or NVFP4.",
               "out[i, j] = alpha * sum over k of (a[i, k] * its scale) * (b[j, k] * its scale) + bias[j]\n"
               "a u4x2 code stands for itself less 8");
  Gemm gemm(op);
  declare_schemes(op, scaled_schemes());
  const QuantisedMatrix a = QuantisedMatrix::declare(
      op, {"a", "The tokens", "a_scale", {gemm.m, gemm.k}, "a_dtype", "a_scale_dtype", "a_block", 1, true, true});
  const QuantisedMatrix b = QuantisedMatrix::declare(op, {"b",
                                                          "One row per output feature",
                                                          "b_scale",
                                                          {gemm.n, gemm.k},
                                                          "b_dtype",
                                                          "b_scale_dtype",
                                                          "b_block",
                                                          0.25,
                                                          false,
                                                          true});
  gemm.declare_output(op);
  const Param alpha = op.param({"alpha", "Multiplies the product", ParamType::real, {"1", "1", "1", "0.5", "0.3719"}});
  op.param(
      {.name = "scale_layout",
       .doc = "The order of e8m0 and e4m3fn scales, as in quantize. In tiles, each serves 32 or 16 values of a row",
       .values = {"linear", "blocked", "aiter"},
       .opt_in = true});
  op.step(
      {"fp8-accumulator", "sums keep 13 fraction bits, as in the FP8 matrix units of Hopper and Ada",
       [=](const Call& call) { return is_fp8(call.input(a.codes)->format) && is_fp8(call.input(b.codes)->format); }});
  op.step({"fold-scales", "MXFP4 weights become e4m3 multiples of their row's largest scale, as in libr4d",
           [=](const Call& call) {
             return call.input(a.codes)->format == Format::e4m3fn && call.input(b.codes)->format == Format::e2m1x2 &&
                    call.input(b.scale)->format == Format::e8m0 &&
                    (call.sizes()[b.block_rows] == 1 || call.sizes()[gemm.n] == 1);
           }});
  op->recipes = {"plain", "narrow-before-bias", "fp8-accumulator+fold-scales",
                 "fp8-accumulator+fold-scales+narrow-before-bias"};
  return op.reference([=, steps = op->steps](Frame& frame) {
    const auto applies = [&](std::string_view name) {
      return frame.uses(name) && std::ranges::find(steps, name, &StepSpec::name)->matters(frame.call());
    };
    const auto [cuts, folds] = std::pair(applies("fp8-accumulator"), applies("fold-scales"));
    const double factor = static_cast<float>(frame.real(alpha));
    gemm.for_tiles(frame, [&](Frame& f, Span tokens, Span features) {
      if (!cuts && !folds && gemm.may_screen(f)) {
        const ScaledTile left = a.tile(f, tokens);
        for (double& scale : std::span(left.scales.mid, left.scales.size())) scale *= factor;
        if (gemm.settle(f, tokens, features, left, b.tile(f, features))) return;
      }
      LongDot dot(tokens.count, features.count, accumulation(f, f.format(gemm.out)));
      std::optional<Fp8Accumulator> losses;
      if (cuts) losses.emplace(tokens.count, features.count);
      const std::vector<double> tops = folds ? largest_of_rows(b.per_row(f, b.scale, features)) : std::vector<double>();
      for (Index i = 0; i * LongDot::stretch < f[gemm.k]; ++i) {
        const auto load = [&, inner = piece(i, LongDot::stretch, f[gemm.k])](const QuantisedMatrix& side, Span rows) {
          return Fp8Accumulator::Factor{side.codes_at(f, rows, inner), side.per_code(f, side.scale, rows, inner),
                                        f.format(side.codes)};
        };
        const auto [left, right] = std::pair(load(a, tokens), load(b, features));
        for (double& code : std::span(right.codes.mid, right.format == Format::u4x2 ? right.codes.size() : 0))
          code -= 8;
        for (double& scale : std::span(left.scales.mid, factor != 1 ? left.scales.size() : 0)) scale *= factor;
        const auto [x, weights] =
            std::pair(dequantised(left.codes, left.scales), dequantised(right.codes, right.scales));
        dot.add(x, folds ? folded(weights, tops) : weights);
        if (losses) losses->add(left, right, x.grain * weights.grain);
      }
      gemm.expect(f, tokens, features, dot, largest_finite(f.format(a.codes)) * largest_finite(f.format(b.codes)),
                  losses);
    });
  });
}

Op int4_gemm() {
  OpBuilder op("int4_gemm", "A linear layer on 4-bit weights, as in GPTQ and AWQ.",
               "w = (code - zero) * scale;  out = x * transpose(w) + bias");
  Gemm gemm(op);
  op.choice({"block", "What shares a scale: rows x columns", {"1x32", "1x64", "1x128", "1x128", "row"}});
  const Operand x = op.input("x", "The tokens", {gemm.m, gemm.k}, "dtype", fills::moderate());
  const QuantisedMatrix w = QuantisedMatrix::declare(
      op, {"codes", "One row per output feature", "scale", {gemm.n, gemm.k}, "u4x2", "dtype", "block", 0.05});
  const Operand zero = op.optional(op.input("zero", "The code that stands for 0 in each block, unpacked. Absent: 8",
                                            op[w.scale].forms[0].axes, "u8", fills::within(0, 15)));
  op[zero].strides = Strides::transposed;
  gemm.declare_output(op);
  op.step({"narrow-weights", "w is rounded to the format of x, as in vLLM's Triton kernels and Marlin"});
  op.step({"narrow-zero", "zero * scale is rounded to the format of x on its own, as in vLLM's f16 path for RDNA",
           [=](const Call& call) { return call.input(zero) != nullptr; }});
  for (const char* weights : {"narrow-weights", "narrow-weights+narrow-zero"})
    op->recipes.insert(op->recipes.end(), {weights, std::string(weights) + "+narrow-before-bias"});
  op->recipes.emplace_back("narrow-before-bias");
  return op.reference([=](Frame& frame) {
    gemm.for_tiles(frame, [&](Frame& f, Span tokens, Span features) {
      // A code times a 16-bit scale is exact in f32, so the first pass narrows a weight as the reference does.
      const bool narrows = f.uses("narrow-weights");
      const bool narrows_alike =
          f.narrowing(f.format(x)).rounding == Rounding::nearest_even && f.format(w.scale) == f.format(x);
      if (gemm.may_screen(f) && !f.uses("narrow-zero") && (!narrows || narrows_alike)) {
        ScaledTile weights = w.tile(f, features);
        if (f.has(zero)) weights.zeros = w.per_row(f, zero, features);
        if (narrows) weights.narrowed = f.format(x);
        if (gemm.settle(f, tokens, features, {f.memory(x(tokens, all))}, weights)) return;
      }
      LongDot dot(tokens.count, features.count, accumulation(f, f.format(x)));
      for (Index i = 0; i * LongDot::stretch < f[gemm.k]; ++i) {
        const Span inner = piece(i, LongDot::stretch, f[gemm.k]);
        const Balls codes = w.codes_at(f, features, inner);
        const Balls scales = w.per_code(f, w.scale, features, inner);
        const Balls zeros = f.has(zero) ? w.per_code(f, zero, features, inner) : Balls::filled(1, 1, 8);
        Balls weights = f.uses("narrow-zero") ? codes * scales - f.narrow(zeros * scales, f.format(x))
                                              : dequantised(codes - zeros, scales);
        weights = f.narrow_if("narrow-weights", weights, f.format(x));
        if (weights.radius != nullptr &&
            std::count(weights.radius, weights.radius + weights.size(), 0.0) == weights.size()) {
          weights = weights.midpoints();
          weights.grain = common_grain(weights);
        }
        dot.add(f.load(x(tokens, inner)), weights);
      }
      gemm.expect(f, tokens, features, dot, 0);
    });
  });
}

}  // namespace radiance::ops
