#include "fills.hpp"

#include <algorithm>
#include <cmath>

#include "radiance/reference/fills.hpp"

namespace radiance::ops::attention_fills {
namespace {

Index number(const Draw& draw, const std::string& name) { return parse_integer(draw.settings.at(name), name); }

// Signs that depend on the position alone, so that a query can aim at one key without seeing the cache.
void write_signature(const Draw& draw, Index position, double size, std::span<double> row) {
  Random random = draw.shared.fork("signature").fork(position);
  for (double& value : row) value = size * random.sign();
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

void declare_scores(OpBuilder& op) {
  op.choice({"scores",
             "peaked: a few keys matter; needle: one does, at an edge or just past it; flat: all weigh the same; huge: "
             "past any softcap",
             {"peaked", "peaked", "peaked", "needle", "needle", "needle", "flat", "flat", "huge"}});
}

// Keys have elements of size 1, so at the usual scale of 1 / sqrt(size) a score is about as large as a query's
// elements, and that of a needle sqrt(size) times as large.
void query(Draw& draw, std::span<double> row) {
  const std::string& scores = draw.settings.at("scores");
  if (scores == "needle") return write_signature(draw, needle_position(draw), 2, row);
  const double size = scores == "flat" ? 0 : scores == "huge" ? 128 : 2;
  for (double& value : row) value = size * draw.random.normal();
}

void key(Draw& draw, std::span<double> row) {
  const std::string& scores = draw.settings.at("scores");
  if (scores == "needle") return write_signature(draw, draw.position, 1, row);
  const double size = scores == "huge" ? 32 : 1;
  for (double& value : row) value = size * draw.random.normal();
}

void value(Draw& draw, std::span<double> row) {
  if (draw.settings.at("scores") != "flat") return fills::moderate()(draw, row);
  if (fills::regime(draw) == fills::Regime::hostile) {
    // Their sum passes f16 long before it is divided.
    for (double& value : row) value = draw.random.uniform(128, 384);
    return;
  }
  // One small integer for each key, so that an output counts the keys that its query saw.
  std::ranges::fill(row, 0);
  row[draw.position % std::ssize(row)] = static_cast<double>(draw.random.between(1, 8));
}

Fill scale(std::string format_setting) {
  return [setting = std::move(format_setting)](Draw& draw, std::span<double> row) {
    std::string format = setting;
    while (draw.settings.contains(format)) format = draw.settings.at(format);
    const bool is_exact = fills::regime(draw) == fills::Regime::exact;
    row[0] = domain_of(parse_format(format).value()) != Domain::code ? 1
             : is_exact                                              ? draw.random.pick<double>({0.5, 2})
                                                                     : draw.random.uniform(0.6, 1.7);
  };
}

void sink(Draw& draw, std::span<double> row) {
  for (double& value : row) value = 2 + 3 * draw.random.normal();
}

}  // namespace radiance::ops::attention_fills
