#include "rows.hpp"

#include "radiance/reference/row_structure.hpp"

namespace radiance::ops {
namespace {

struct TiedAxis final : RowStructure {
  std::vector<Knob> draw(Drawing& drawing) const override {
    if (tie) tie(drawing);
    return {};
  }
  void plan(const Op& /*op*/, const Settings& settings, Sizes& sizes) const override {
    sizes.values[axis.id] = size(settings, sizes);
  }
  void bind(const Op& /*op*/, const Capture& /*capture*/, Sizes& /*sizes*/, Batch& /*batch*/) const override {}

  Axis axis;
  std::function<Index(const Settings&, const Sizes&)> size;
  std::function<void(Drawing&)> tie;
};

}  // namespace

TokenRows declare_token_rows(OpBuilder& op) {
  declare_dtype(op);
  return {op.axis({.name = "tokens", .item = "token", .doc = "rows", .max = 600000, .edges = {4, 16, 32, 128, 1024}}),
          op.axis({.name = "channels",
                   .item = "channel",
                   .doc = "the length of a row",
                   .max = 17408,
                   .edges = {128, 256, 320, 768, 1024, 1408, 2048, 5120},
                   .on_edge = 0.6})};
}

Axis declare_tied_axis(OpBuilder& op, const TokenRows& rows, AxisSpec spec,
                       std::function<Index(const Settings&, const Sizes&)> size, std::function<void(Drawing&)> tie) {
  const auto tied = std::make_shared<TiedAxis>();
  spec.owner = tied.get();
  tied->axis = op.axis(std::move(spec));
  tied->row_axis = op.declared()[rows.tokens].name;
  tied->size = std::move(size);
  tied->tie = std::move(tie);
  op->structures.push_back(tied);
  return tied->axis;
}

std::vector<std::string> combined_recipes(const std::vector<std::string>& firsts,
                                          const std::vector<std::string>& seconds) {
  std::vector<std::string> recipes;
  for (const std::string& second : seconds) {
    for (const std::string& first : firsts)
      recipes.push_back(first == "plain" ? second : second == "plain" ? first : join({first, second}, "+"));
  }
  return recipes;
}

Op with_output(OpBuilder op, const TokenRows& rows) {
  const Operand out = op.output("out", "The result", {rows.tokens, rows.channels}, "dtype");
  return op.reference(equations([=](Equations& e, const Frame&) { e.expect(out, rows.value(e)); }));
}

}  // namespace radiance::ops
