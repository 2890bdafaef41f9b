#include "radiance/reference/quantised.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "radiance/core/error.hpp"
#include "radiance/core/kernel.hpp"
#include "radiance/reference/fills.hpp"
#include "radiance/reference/row_structure.hpp"
#include "radiance/reference/scale_layout.hpp"

namespace radiance {

Format format_named(const Settings& settings, std::string word) {
  while (settings.contains(word)) word = settings.at(word);
  return parse_format(word).value();
}

namespace {

bool is_fp8(Format format) { return is_float(format) && domain_of(format) == Domain::code && !is_packed(format); }

// The size of a code in a matrix that was quantised by its largest values.
double usual_code(Format format) {
  return is_packed(format) ? 4 : domain_of(format) == Domain::code ? largest_finite(format) / 4 : 1;
}

// An FP8 accumulator is exact while the magnitudes sum to under 2^13 units. A term has 21 on average.
constexpr double exact_fp8_terms = 200;

Fill fill_codes(const QuantisedSpec& spec) {
  return [is_left = spec.is_left, reals = fills::moderate(spec.size)](Draw& draw, std::span<double> row) {
    const Format format = draw.format;
    if (domain_of(format) != Domain::code) return reals(draw, row);
    const fills::Regime regime = fills::regime(draw);
    const Index hostility = regime == fills::Regime::hostile ? draw.shared.fork("codes").between(1, 3) : 0;
    const bool has_one_sign = hostility == 1;
    const double share = is_left || !is_fp8(format) ? 1 : exact_fp8_terms / static_cast<double>(row.size());
    const double largest = largest_finite(format);
    for (double& code : row) {
      std::uint64_t bits = draw.random.bits() & 0xFF;
      if (is_packed(format)) {
        if (has_one_sign) bits = format == Format::u4x2 ? bits | 0x88 : bits & 0x77;
      } else if (regime == fills::Regime::exact) {
        bits = encode(format, draw.random.chance(share) ? static_cast<double>(draw.random.between(-4, 4)) : 0);
      } else if (hostility != 2 || !std::isfinite(decode(format, bits))) {
        const double value = std::clamp(largest / 4 * draw.random.normal(), -largest, largest);
        bits = encode(format, has_one_sign ? std::abs(value) : value);
      }
      code = static_cast<double>(bits & 0xFF);
    }
  };
}

// Each block has its own. Hostile ones span more binades than e4m3 has, and some are the least that there is.
Fill fill_scales(const QuantisedSpec& spec) {
  return fills::coded([spec](Draw& draw, std::span<double> row) {
    const fills::Regime regime = fills::regime(draw);
    const double usual = spec.size / usual_code(format_named(draw.settings, spec.format));
    const bool spreads = regime == fills::Regime::hostile && row.size() > 1 && draw.shared.fork("scales").chance(0.5);
    for (double& scale : row) {
      scale = regime == fills::Regime::exact ? std::ldexp(1.0, static_cast<int>(draw.random.between(-5, -3)))
                                             : usual * draw.random.uniform(0.5, 2);
      if (is_fp8(draw.format)) scale = std::max(scale, smallest_normal(draw.format));
      if (spreads && &scale != row.data())
        scale = draw.random.chance(0.1) ? 0 : std::ldexp(scale, static_cast<int>(draw.random.between(-14, 0)));
      if (draw.format == Format::e8m0) scale = std::ldexp(1.0, scale > 0 ? std::ilogb(scale) : -127);
    }
  });
}

class Blocking final : public RowStructure {
 public:
  QuantisedSpec spec;
  QuantisedMatrix matrix;
  Axis packing;

  // Tiles mix the rows, so none can be run alone.
  std::vector<Knob> draw(Drawing& drawing) const override {
    const Settings& settings = drawing.settings;
    if (settings.at("law") == law::batch && tiled_block(settings, format_named(settings, spec.scale_format)))
      drawing.set("law", "none");
    return {};
  }

  // Packed codes come in whole groups.
  void finish(Drawing& drawing) const override {
    if (!is_packed(format_named(drawing.settings, spec.format))) return;
    const Index group = std::max<Index>(block_of(drawing.settings).second, 2);
    drawing.set(last_axis, round_up(parse_integer(drawing.settings.at(last_axis), last_axis), group));
  }

  void plan(const Op& /*op*/, const Settings& settings, Sizes& sizes) const override {
    std::tie(sizes.values[matrix.block_rows.id], sizes.values[matrix.block_columns.id]) = block_of(settings);
    sizes.values[packing.id] = is_packed(format_named(settings, spec.format)) ? 2 : 1;
    if (sizes[spec.axes.back()] % sizes[packing] != 0)
      throw InputError(fmt::format("two codes of {} share a byte, so {} must be even", spec.name, last_axis));
    const std::optional<std::pair<Index, Index>> block =
        tiled_block(settings, format_named(settings, spec.scale_format));
    sizes.values[matrix.tiled.id] = block ? 1 : 0;
    if (block && (block != block_of(settings) || settings.at("law") == law::batch))
      throw InputError(fmt::format("tiles of scales need {}=1x{}, and no law=batch", spec.block, block->second));
  }

  void bind(const Op& /*op*/, const Capture& capture, Sizes& sizes, Batch& /*batch*/) const override {
    for (const Axis axis : {matrix.block_rows, matrix.block_columns, matrix.tiled}) sizes.values[axis.id] = 0;
    sizes.values[packing.id] = 1;
    if (!capture.inputs.contains(spec.name)) return;
    const Tensor& codes = capture.inputs.at(spec.name);
    sizes.values[packing.id] = is_packed(codes.format) ? 2 : 1;
    const Index columns = codes.shape.back() * sizes[packing];
    Index& wanted = sizes.values[spec.axes.back().id];
    if (wanted != unknown_size && wanted != columns) {
      throw InputError(fmt::format("inconsistent shapes: {} is {}, but a row of inputs/{} {} holds {} values",
                                   last_axis, wanted, spec.name, to_string(codes.shape), columns));
    }
    wanted = columns;
    const auto scale = capture.inputs.find(spec.scale_name);
    if (const auto block =
            scale == capture.inputs.end() ? std::nullopt : tiled_block(capture.params, scale->second.format)) {
      std::tie(sizes.values[matrix.block_rows.id], sizes.values[matrix.block_columns.id]) = *block;
      sizes.values[matrix.tiled.id] = 1;
      return;
    }
    const auto block_along = [&](Index axis, Index extent) -> Index {
      const Index count = scale == capture.inputs.end() ? 1 : scale->second.shape[axis];
      if (count == 1) return 0;
      for (const Index size : {1, 16, 32, 64, 128, 256}) {
        if (ceil_div(extent, size) == count && (size < 256 || extent % size == 0)) return size;
      }
      throw InputError(fmt::format(
          "inputs/{} has shape {}, which fits no blocking of the {} x {} values of {}: a block has 1, 16, 32, 64, 128 "
          "or 256 of an axis, or all of it",
          spec.scale_name, to_string(scale->second.shape), codes.shape[codes.rank() - 2], columns, spec.name));
    };
    sizes.values[matrix.block_rows.id] = block_along(codes.rank() - 2, codes.shape[codes.rank() - 2]);
    sizes.values[matrix.block_columns.id] = block_along(codes.rank() - 1, columns);
  }

  std::string last_axis;

 private:
  // Padding hides the count of tiled scales, so their format gives the block.
  std::optional<std::pair<Index, Index>> tiled_block(const Settings& params, Format scale) const {
    if (!spec.may_be_tiled || params.at("scale_layout") == "linear" || info(scale).bytes > 1) return std::nullopt;
    return std::pair<Index, Index>(1, scale == Format::e8m0 ? 32 : 16);
  }

  std::pair<Index, Index> block_of(const Settings& settings) const {
    const std::string& block = settings.at(spec.block);
    if (block == "tensor" || block == "row") return {block == "row" ? 1 : 0, 0};
    const std::vector<std::string> sizes = split(block, "x");
    return {parse_integer(sizes.at(0), spec.block), parse_integer(sizes.at(1), spec.block)};
  }
};

class Schemes final : public RowStructure {
 public:
  std::vector<Settings> schemes;

  std::vector<Knob> draw(Drawing& drawing) const override {
    std::vector<Settings> agreeing;
    std::ranges::copy_if(schemes, std::back_inserter(agreeing), [&](const Settings& scheme) {
      return std::ranges::all_of(scheme, [&](const auto& setting) {
        const auto allowed = drawing.narrowing.find(setting.first);
        return allowed == drawing.narrowing.end() || contains(allowed->second, setting.second);
      });
    });
    if (agreeing.empty()) return {};
    for (const auto& [name, value] : drawing.random.pick(agreeing)) drawing.settings[name] = value;
    return {};
  }

  void plan(const Op& /*op*/, const Settings& /*settings*/, Sizes& /*sizes*/) const override {}
  void bind(const Op& /*op*/, const Capture& /*capture*/, Sizes& /*sizes*/, Batch& /*batch*/) const override {}
};

Region region_of(Operand operand, std::optional<Index> matrix, Span rows, Span columns) {
  return matrix ? operand(*matrix, rows, columns) : operand(rows, columns);
}

}  // namespace

QuantisedMatrix QuantisedMatrix::declare(OpBuilder& op, const QuantisedSpec& spec) {
  const auto blocking = std::make_shared<Blocking>();
  op->structures.push_back(blocking);
  const auto [rows, columns] = std::pair(spec.axes[spec.axes.size() - 2], spec.axes.back());
  const auto [row_name, column_name] = std::pair(op.declared()[rows].name, op.declared()[columns].name);
  blocking->spec = spec;
  blocking->row_axis = op.declared()[spec.axes.front()].name;
  blocking->last_axis = column_name;
  const auto owned = [&](const char* suffix, std::string doc) {
    return op.axis({.name = spec.name + suffix, .doc = std::move(doc), .min = 0, .owner = blocking.get()});
  };
  QuantisedMatrix& matrix = blocking->matrix;
  const Axis packing = blocking->packing = owned("_packing", "values in an element: 2 if the format is packed");
  matrix.block_rows = owned("_block_rows", "rows that share a scale; 0 for all");
  matrix.block_columns = owned("_block_columns", "values of a row that share a scale; 0 for all");
  const Axis tiled = matrix.tiled = owned("_tiled", "1 if the scales are stored in tiles");
  const auto blocks = [&](const char* suffix, const std::string& of, Axis axis, Axis block,
                          Index ScaleLayout::* multiple) {
    const std::string doc = "blocks along " + of + (spec.may_be_tiled ? ", up to whole tiles" : "");
    return op.derived(spec.scale_name + suffix, "block", doc, [=](const Sizes& s) {
      const Index count = s[block] == 0 ? 1 : ceil_div(s[axis], s[block]);
      return s[tiled] == 0 ? count : round_up(count, ScaleLayout::named(s.params.at("scale_layout")).*multiple);
    });
  };
  std::vector<Axis> axes = spec.axes;
  axes.back() = op.derived(spec.name + "_columns", "column", fmt::format("{} / {}_packing", column_name, spec.name),
                           [columns = columns, packing](const Sizes& s) { return s[columns] / s[packing]; });
  matrix.codes = op.input(spec.name, spec.doc, axes, spec.format, fill_codes(spec));
  axes[axes.size() - 2] = blocks("_rows", row_name, rows, matrix.block_rows, &ScaleLayout::row_multiple);
  axes.back() = blocks("_columns", column_name, columns, matrix.block_columns, &ScaleLayout::column_multiple);
  matrix.scale = op.input(spec.scale_name, "One for each block of " + spec.name + ". Its shape gives the blocks", axes,
                          spec.scale_format, fill_scales(spec));
  op[matrix.scale].strides = Strides::transposed;
  return matrix;
}

Balls QuantisedMatrix::blocks_at(const Frame& frame, Operand per_block, Span down, Span across,
                                 std::optional<Index> matrix) const {
  if (frame[tiled] == 0) return frame.load(region_of(per_block, matrix, down, across));
  const ScaleLayout layout = ScaleLayout::named(frame.call().param_or("scale_layout", ""));
  const Tile stored = frame.memory(region_of(per_block, matrix, all, all));
  const Balls result = Balls::allocate(down.count, across.count, 1);
  for (Index i = 0; i < result.size(); ++i) {
    const Index place = layout.offset(down.begin + i / across.count, across.begin + i % across.count, stored.columns);
    result.mid[i] = decode(stored.format, load_bits(stored.address(place / stored.columns, place % stored.columns), 1));
  }
  return result;
}

Balls QuantisedMatrix::per_row(const Frame& frame, Operand per_block, Span rows, std::optional<Index> matrix) const {
  const Index columns = frame.input(codes).shape.back() * (is_packed(frame.format(codes)) ? 2 : 1);
  const Span across{0, frame[block_columns] > 0 ? ceil_div(columns, frame[block_columns]) : 1};
  if (frame[block_rows] == 1) return blocks_at(frame, per_block, rows, across, matrix);
  const Balls result = Balls::allocate(rows.count, across.count, 1);
  const Index height = frame[block_rows] > 0 ? frame[block_rows] : rows.end();
  Balls own;
  for (Index row = rows.begin; row < rows.end(); ++row) {
    if (row == rows.begin || row % height == 0) own = blocks_at(frame, per_block, {row / height, 1}, across, matrix);
    paste(own, result, row - rows.begin, 0);
  }
  return result;
}

ScaledTile QuantisedMatrix::tile(const Frame& frame, Span rows, std::optional<Index> matrix) const {
  ScaledTile tile{.codes = frame.memory(region_of(codes, matrix, rows, all)),
                  .scales = frame.has(scale) ? per_row(frame, scale, rows, matrix) : Balls::filled(rows.count, 1, 1)};
  tile.block = frame.has(scale) && frame[block_columns] > 0 ? frame[block_columns] : 2 * tile.codes.columns;
  if (tile.codes.format == Format::u4x2) tile.zeros = Balls::filled(rows.count, tile.scales.columns, 8);
  return tile;
}

Balls QuantisedMatrix::codes_at(const Frame& frame, Span rows, Span columns, std::optional<Index> matrix) const {
  const Format format = frame.format(codes);
  if (!is_packed(format)) return frame.load(region_of(codes, matrix, rows, columns));
  std::array<double, 16> values{};
  for (std::size_t code = 0; code < values.size(); ++code) values[code] = decode(format, code);
  const Tile bytes = frame.memory(region_of(codes, matrix, rows, {columns.begin / 2, columns.count / 2}));
  const Balls result = Balls::allocate(rows.count, columns.count, 1);
  for (Index row = 0; row < bytes.rows; ++row) {
    const std::byte* const from = bytes.address(row, 0);
    double* const to = result.mid + row * columns.count;
    for (Index i = 0; i < bytes.columns; ++i) {
      const auto byte = static_cast<unsigned>(from[i * bytes.column_stride]);
      to[2 * i] = values[byte & 15];
      to[2 * i + 1] = values[byte >> 4];
    }
  }
  return result;
}

Balls QuantisedMatrix::per_code(const Frame& frame, Operand per_block, Span rows, Span columns,
                                std::optional<Index> matrix) const {
  const Index height = frame[block_rows] > 0 ? frame[block_rows] : rows.end();
  const Index width = frame[block_columns] > 0 ? frame[block_columns] : columns.end();
  const auto covering = [](Span span, Index size) {
    return Span{span.begin / size, ceil_div(span.end(), size) - span.begin / size};
  };
  const auto [down, across] = std::pair(covering(rows, height), covering(columns, width));
  const Balls blocks = blocks_at(frame, per_block, down, across, matrix);
  const Balls result = Balls::allocate(rows.count, columns.count, 1);
  for (Index row = 0; row < rows.count; ++row) {
    const double* const from = blocks.mid + ((rows.begin + row) / height - down.begin) * across.count;
    for (Index block = 0, done = 0; block < across.count; ++block) {
      const Index end = std::min((across.begin + block + 1) * width - columns.begin, columns.count);
      std::fill(result.mid + row * columns.count + done, result.mid + row * columns.count + end, from[block]);
      done = end;
    }
  }
  return result;
}

// A code times a scale is rounded to f32 here, as it is by any kernel that scales its weights.
Expression QuantisedMatrix::values(Equations& e, Index matrix) const {
  const Frame& f = e.frame;
  const Shape& stack = f.input(codes).shape;
  const Shape shape{stack[1], stack[2] * (is_packed(f.format(codes)) ? 2 : 1)};
  if (!f.has(scale) && domain_of(f.format(codes)) == Domain::real) return reshape(slice(e[codes], 0, matrix, 1), shape);
  const std::string name = fmt::format("{} of {}", f.call().op()[codes].name, matrix);
  const auto values = [*this, &f, matrix](Span rows, Span columns) {
    // Two codes may share a byte.
    const Index pair = is_packed(f.format(codes)) ? 2 : 1;
    const Span whole{columns.begin / pair * pair, round_up(columns.end(), pair) - columns.begin / pair * pair};
    const Balls own = codes_at(f, rows, whole, matrix);
    const Balls scales =
        f.has(scale) ? per_code(f, scale, rows, whole, matrix) : Balls::filled(rows.count, whole.count, 1);
    const Tensor result = Tensor::allocate(Format::f32, {rows.count, whole.count});
    const double zero = f.format(codes) == Format::u4x2 ? 8 : 0;
    auto* const to = reinterpret_cast<float*>(result.data);
#pragma omp simd
    for (Index k = 0; k < own.size(); ++k) to[k] = static_cast<float>((own.mid[k] - zero) * scales.mid[k]);
    return result.slice(1, columns.begin - whole.begin, columns.count);
  };
  e.graph.dequantised[name] = std::make_shared<Dequantised>(
      Dequantised{values, [*this, &f, matrix](Span rows) { return tile(f, rows, matrix); }});
  return operand(e.graph, Kind::input, name, Format::f32, shape);
}

void declare_schemes(OpBuilder& op, const std::vector<Settings>& schemes) {
  for (const auto& [name, simplest] : schemes.front()) {
    const char* const doc = name.ends_with("block") ? "What shares a scale: rows x columns" : "The operand's format";
    ChoiceSpec choice{name, doc, {}};
    for (const Settings& scheme : schemes) {
      if (!contains(choice.values, scheme.at(name))) choice.values.push_back(scheme.at(name));
    }
    op.choice(std::move(choice));
  }
  const auto structure = std::make_shared<Schemes>();
  structure->schemes = schemes;
  op->structures.push_back(structure);
}

}  // namespace radiance
