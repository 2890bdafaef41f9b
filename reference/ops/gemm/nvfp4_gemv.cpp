#include "../common.hpp"

namespace radiance::ops {
namespace {

// Blocked scales come in tiles of 128 rows by 4 blocks, 512 bytes each.
constexpr Index tile_rows = 128;
constexpr Index tile_blocks = 4;
constexpr Index tile_bytes = tile_rows * tile_blocks;

Index blocked_bytes(Index rows, Index blocks) {
  return ceil_div(rows, tile_rows) * ceil_div(blocks, tile_blocks) * tile_bytes;
}

// Where the scale of (row, block 0) sits. Each further tile of blocks is 512 bytes on.
Index blocked_offset(Index row, Index blocks) {
  return row / tile_rows * ceil_div(blocks, tile_blocks) * tile_bytes + row % 32 * 16 +
         row % tile_rows / 32 * tile_blocks;
}

void fill_codes(Draw& draw, std::span<double> row) {
  // Without sign bits nothing cancels, so a narrow accumulator drifts.
  const bool one_sign = fills::regime(draw) == fills::Regime::hostile && draw.shared.fork("one sign").chance(0.3);
  for (double& code : row) code = static_cast<double>(draw.random.bits() & (one_sign ? 0x77 : 0xFF));
}

// Hostile cases draw every finite code. Large scales of `a` then meet small ones of `b`, so that f16 holds the result.
double scale_code(Draw& draw, bool of_matrix) {
  switch (fills::regime(draw)) {
    case fills::Regime::exact:
      return static_cast<double>(draw.random.between(5, 7) * 8);
    case fills::Regime::ordinary:
      return static_cast<double>(draw.random.between(0x20, 0x3F));
    case fills::Regime::hostile:
      break;
  }
  const bool is_wide = draw.shared.fork("wide scales").chance(0.5) == of_matrix;
  return static_cast<double>(draw.random.between(0, is_wide ? 0x7E : 0x10) + (draw.random.chance(0.1) ? 0x80 : 0));
}

Fill fill_scales(std::optional<Axis> rows, Axis blocks) {
  return [=](Draw& draw, std::span<double> row) {
    if (draw.settings.at("scale_layout") == "linear") {
      for (double& code : row) code = scale_code(draw, rows.has_value());
      return;
    }
    std::ranges::fill(row, draw.settings.at("poison") == "nan" ? 0x7F : 0x7E);
    for (Index i = 0; i < (rows ? draw.sizes[*rows] : 1); ++i) {
      for (Index j = 0; j < draw.sizes[blocks]; ++j) {
        row[blocked_offset(i, draw.sizes[blocks]) + j / tile_blocks * tile_bytes + j % tile_blocks] =
            scale_code(draw, rows.has_value());
      }
    }
  };
}

// The scales of one row, in order; a blocked row ends with up to three of padding.
Tile row_scales(const Tensor& scales, bool blocked, Index batch, Index row, Index blocks) {
  const Index step = scales.strides.back();
  if (!blocked)
    return {scales.format, scales.address(Position{batch, scales.rank() == 3 ? row : 0}), 1, blocks, 0, step};
  return {scales.format,
          scales.address(Position{batch, blocked_offset(row, blocks)}),
          ceil_div(blocks, tile_blocks),
          tile_blocks,
          tile_bytes * step,
          step};
}

}  // namespace

Op nvfp4_gemv() {
  OpBuilder op("nvfp4_gemv", "Batched matrix-vector product of e2m1 codes with one e4m3 scale per 16.",
               "out[l, i] = sum over j of a[l, i, j] * sfa[l, i, j / 16] * b[l, j] * sfb[l, j / 16]\n"
               "a blocked scale (i, j) is at 512 * (i / 128 * ceil(blocks / 4) + j / 4) + 16 * (i % 32) + 4 * (i % 128 "
               "/ 32) + j % 4");
  const Axis batches = op.axis({.name = "batches", .item = "batch", .doc = "L", .max = 4});
  const Axis m = op.axis({.name = "m", .item = "row", .doc = "rows of a", .max = 262144, .edges = {8, 32, 128, 256}});
  const Axis k = op.axis({.name = "k",
                          .doc = "codes in a row",
                          .min = 16,
                          .max = 16400,
                          .multiple = 16,
                          .edges = {64, 256, 1024, 2048, 8192}});
  const Axis bytes = op.derived("bytes", "byte", "k / 2", [=](const Sizes& s) { return s[k] / 2; });
  op->axes[k.id].infer = [=](const Sizes& s) { return s[bytes] * 2; };
  const Axis blocks = op.derived("blocks", "block", "k / 16", [=](const Sizes& s) { return s[k] / 16; });
  const Axis sfa_bytes = op.derived("sfa_bytes", "byte", "512 * ceil(m / 128) * ceil(blocks / 4)",
                                    [=](const Sizes& s) { return blocked_bytes(s[m], s[blocks]); });
  const Axis sfb_bytes = op.derived("sfb_bytes", "byte", "512 * ceil(blocks / 4)",
                                    [=](const Sizes& s) { return blocked_bytes(1, s[blocks]); });
  const Param layout = op.param({"scale_layout", "How the scales are stored", ParamType::word, {"blocked", "linear"}});
  const Condition blocked{"scale_layout", {"blocked"}};
  const Condition linear{"scale_layout", {"linear"}};

  const Operand a = op.input("a", "The matrices", {batches, m, bytes}, "e2m1x2", fill_codes);
  const Operand sfa = op.input("sfa", "Scales of a. Padding may hold anything", {}, "e4m3fn", fill_scales(m, blocks));
  const Operand b = op.input("b", "The vectors", {batches, bytes}, "e2m1x2", fill_codes);
  const Operand sfb = op.input("sfb", "Scales of b", {}, "e4m3fn", fill_scales(std::nullopt, blocks));
  op[sfa].forms = {{{batches, sfa_bytes}, blocked}, {{batches, m, blocks}, linear}};
  op[sfb].forms = {{{batches, sfb_bytes}, blocked}, {{batches, blocks}, linear}};
  op[sfa].strides = op[sfb].strides = Strides::pitched;
  const Operand out = op.output("out", "The products", {batches, m}, "f16");
  declare_accumulation(op);
  op->propagates_nan = true;
  op->preset = [](const Model& model, Index) {
    return Narrowing{{"batches", {"1"}},
                     {"m", {std::to_string(model.at("out_features"))}},
                     {"k", {std::to_string(model.at("in_features"))}}};
  };
  return op.reference([=](Frame& frame) {
    constexpr Index tile = 16;
    const Index tiles = ceil_div(frame[m], tile);
    const bool is_blocked = frame.word(layout) == "blocked";
    const auto contiguous = [&](Operand codes) {
      return frame.input(codes).strides.back() == 1 ? frame.input(codes) : frame.input(codes).clone();
    };
    const Tensor matrices = contiguous(a);
    const Tensor vectors = contiguous(b);
    frame.parallel(frame[batches] * tiles, [&](Frame& f, Index task) {
      const Index batch = task / tiles;
      const Span span = piece(task % tiles, tile, f[m]);
      std::vector<Fp4Row> rows;
      for (Index i = span.begin; i < span.end(); ++i)
        rows.push_back(
            {matrices.address(Position{batch, i}), row_scales(f.input(sfa), is_blocked, batch, i, f[blocks])});
      const Fp4Row vector{vectors.address(Position{batch}), row_scales(f.input(sfb), is_blocked, batch, 0, f[blocks])};
      f.expect(out(batch, span), fp4_dots(rows, vector, f[k], accumulation(f, Format::f16)));
    });
  });
}

}  // namespace radiance::ops
