#include "fills.hpp"

#include <algorithm>
#include <cmath>

#include "radiance/reference/fills.hpp"
#include "radiance/reference/quantised.hpp"

namespace radiance::ops::attention_fills {
namespace {

Index number(const Draw& draw, const std::string& name) { return parse_integer(draw.settings.at(name), name); }

// Signs that depend on the position alone, so that a query can aim at one key without seeing the cache.
void write_signature(const Draw& draw, Index position, double size, std::span<double> row) {
  Random random = draw.shared.fork("signature").fork(position);
  for (double& value : row) value = size * random.sign();
}

// A kernel may round its queries, which moves a huge score by more than 1. So such scores are either all far past the
// cap, or have one far above the others.
bool is_past_cap(const Draw& draw) {
  const std::string& scores = draw.settings.at("scores");
  const bool is_hostile = scores != "flat" && fills::regime(draw) == fills::Regime::hostile;
  return draw.settings.at("softcap") != "0" && (scores == "huge" || is_hostile);
}

double scale_over_usual(const Draw& draw, std::span<double> row) {
  const std::string& scale = draw.settings.at("scale");
  return scale == "auto" ? 1 : std::max(std::abs(parse_real(scale, "scale")) * std::sqrt(row.size()), 0.1);
}

// A key at an edge of what the query sees, just outside one, or anywhere before it.
Index needle_position(Draw& draw) {
  const Index own = draw.position;
  const Index window = number(draw, "window");
  const Index page = own - own % number(draw, "page_size");
  const Index first = window > 0 ? own - window + 1 : 0;
  const Index anywhere = draw.random.between(0, std::max<Index>(own, 0));
  return std::max<Index>(draw.random.pick<Index>({own, own + 1, first, first - 1, page, page - 1, anywhere, anywhere}),
                         0);
}

}  // namespace

Axis declare_head_size(OpBuilder& op) {
  return op.axis({.name = "head_size",
                  .item = "channel",
                  .doc = "D",
                  .max = 256,
                  .edges = {32, 64, 64, 72, 80, 96, 128, 128, 192, 256},
                  .on_edge = 0.85});
}

Param declare_lse_base(OpBuilder& op) {
  return op.param({"lse_base", "The base of the logarithms. FlashInfer's is 2", ParamType::word, {"e", "e", "2"}});
}

Operand declare_scale(OpBuilder& op, const std::string& name, Axis one, const Condition& present) {
  const Operand scale = op.input(name, "Absent: 1", {one}, "f32", [present](Draw& draw, std::span<double> row) {
    row[0] = domain_of(format_named(draw.settings, present.setting)) != Domain::code ? 1
             : fills::regime(draw) == fills::Regime::exact ? draw.random.pick<double>({0.5, 2})
                                                           : draw.random.uniform(0.6, 1.7);
  });
  op[scale].forms.emplace_back();
  op[scale].optional = true;
  op[scale].present = present;
  return scale;
}

void declare_scores(OpBuilder& op) {
  op.choice({"scores",
             "peaked: a few keys matter; needle: one does, at an edge or just past it; flat: all weigh the same; huge: "
             "past the range of exp, or far past the softcap; low: all are far below zero",
             {"peaked", "peaked", "peaked", "needle", "needle", "needle", "flat", "flat", "huge", "low"}});
}

// Keys have elements of size 1, so at the usual scale of 1 / sqrt(size) a score is about as large as a query's
// elements, and that of a needle sqrt(size) times as large.
void query(Draw& draw, std::span<double> row) {
  const std::string& scores = draw.settings.at("scores");
  if (is_past_cap(draw)) return write_signature(draw, 0, 128, row);
  if (scores == "needle") return write_signature(draw, needle_position(draw), 2, row);
  if (scores == "huge") return write_signature(draw, needle_position(draw), 12 / scale_over_usual(draw, row), row);
  if (scores == "low") {
    const double unit = 1 / scale_over_usual(draw, row);
    write_signature(draw, draw.position, 4 * unit, row);
    // Every key has 16 there, so even the score of its own is about -112, of which an exp is zero.
    row[0] = -unit * (7 * std::sqrt(row.size()) + static_cast<double>(row.size() - 1) / 4);
    return;
  }
  for (double& value : row) value = scores == "flat" ? 0 : 2 * draw.random.normal();
}

void key(Draw& draw, std::span<double> row) {
  const std::string& scores = draw.settings.at("scores");
  if (is_past_cap(draw)) return write_signature(draw, 0, 32 * draw.random.sign(), row);
  if (scores == "needle" || scores == "huge" || scores == "low") {
    write_signature(draw, draw.position, 1, row);
    if (scores == "low") row[0] = 16;
    return;
  }
  for (double& value : row) value = draw.random.normal();
}

void value(Draw& draw, std::span<double> row) {
  if (draw.settings.at("scores") != "flat") return fills::moderate()(draw, row);
  if (fills::regime(draw) == fills::Regime::hostile) {
    // Their sum passes f16 long before it is divided.
    for (double& value : row) value = draw.random.uniform(128, 384);
    return;
  }
  // Each key has one small integer, and those of a channel sum to 1 or 2 in magnitude however many there are. So one
  // key more or less changes an output by more than its own size, at any length.
  const Index size = std::ssize(row);
  const auto sum_up_to = [&](Index key) {
    return key < 0 ? 0 : draw.operand.fork(draw.index[2]).fork(key).between(1, 2) * (key / size % 2 == 0 ? 1 : -1);
  };
  std::ranges::fill(row, 0);
  row[draw.position % size] = static_cast<double>(sum_up_to(draw.position) - sum_up_to(draw.position - size));
}

// Exact cases have power-of-two scales, so halfway between two codes stays halfway. Hostile ones pass the largest code,
// or round to either zero.
void to_cache(Draw& draw, std::span<double> row) {
  const Format codes = format_named(draw.settings, "cache_dtype");
  const fills::Regime regime = fills::regime(draw);
  if (domain_of(codes) != Domain::code) return fills::activation()(draw, row);
  const double largest = largest_finite(codes);
  for (double& value : row) {
    const Index below = draw.random.between(0, static_cast<Index>(encode(codes, largest)) - 1);
    const double midpoint = (decode(codes, below) + decode(codes, below + 1)) / 2;
    value = regime == fills::Regime::exact ? draw.random.sign() * midpoint
            : regime == fills::Regime::ordinary
                ? 4 * draw.random.normal()
                : draw.random.normal() * draw.random.pick<double>({largest, 1, smallest_normal(codes) / 8});
    if (regime == fills::Regime::exact) value += ulp(draw.format, value) * draw.random.pick<double>({0, 0, -1, 1});
    value = std::clamp(value, -largest_finite(draw.format), largest_finite(draw.format));
  }
}

void sink(Draw& draw, std::span<double> row) {
  for (double& value : row) value = draw.settings.at("scores") == "low" ? -200 : 2 + 3 * draw.random.normal();
}

}  // namespace radiance::ops::attention_fills
