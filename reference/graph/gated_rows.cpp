#include "gated_rows.hpp"

#include <algorithm>
#include <set>

#include "radiance/reference/elementwise.hpp"

namespace radiance {
namespace {

// The last nodes of a graph, which each have a value for every output, and the leaves that they start from.
class Ending {
 public:
  static std::optional<Ending> match(const Frame& frame, const Graph& graph, int root, Arithmetic arithmetic) {
    Ending ending(graph, arithmetic);
    std::set<int, std::greater<>> open{root};
    for (const int id : open) {
      const Node& node = graph[id];
      const bool is_operand = node.kind == Kind::input && frame.call().capture().inputs.contains(node.name);
      if (node.is_integer || node.shape.size() != 2) return std::nullopt;
      if (node.shape != graph[root].shape || is_operand) {
        if (is_operand && info(node.format).bytes > 4) return std::nullopt;
        ending.leaves_.push_back(id);
      } else if (has_rule(node)) {
        ending.steps_.insert(ending.steps_.begin(), id);
        open.insert(node.arguments.begin(), node.arguments.end());
      } else {
        return std::nullopt;
      }
    }
    return ending.steps_.empty() ? std::nullopt : std::optional(ending);
  }

  const std::vector<int>& leaves() const { return leaves_; }

  /// A long sum's radius would leave a third of the outputs in doubt. Without a rounding on the way it moves no
  /// midpoint, and a rounded midpoint is accepted at any radius. So a row's factor keeps only its error in f32.
  Enclosures operator()(std::span<const Enclosures> given) const {
    std::vector leaves(given.begin(), given.end());
    if (std::ranges::none_of(steps_, [&](int id) { return graph_[id].kind == Kind::round; })) {
      for (Enclosures& leaf : leaves) leaf.relative = std::min(leaf.relative, 0x1p-23);
    }
    return evaluate<Enclosures>(leaves, [&](const Node& node, std::span<const Enclosures> x) {
      if (node.kind == Kind::multiply) return x[0] * x[1];
      if (node.kind == Kind::add) return x[0] + x[1];
      if (node.kind == Kind::erf) return erf(x[0]);
      if (node.kind == Kind::may_round) return losing(x[0], std::max(node.number, 0x1p-24));
      return node.kind == Kind::sigmoid ? sigmoid(x[0]) : narrow(x[0], {node.format, arithmetic_.rounding});
    });
  }

  /// Each leaf is one row, of the same length. The radii are the evaluator's, since these rules need no variance.
  Balls operator()(std::span<const Balls> leaves) const {
    const Box box = Box::whole({leaves[0].columns});
    std::vector<Block> blocks;
    for (const Balls& leaf : leaves) blocks.push_back({box, {1}, leaf.mid, leaf.radius, leaf.radius});
    const Block result = evaluate<Block>(
        blocks, [&](const Node& node, std::span<const Block> x) { return apply(node, x, box, arithmetic_); });
    return {.rows = 1, .columns = box.size(), .mid = result.mid, .radius = result.radius, .storage = result.storage};
  }

 private:
  Ending(const Graph& graph, Arithmetic arithmetic) : graph_(graph), arithmetic_(arithmetic) {}

  static bool has_rule(const Node& node) {
    if (node.kind == Kind::round) return info(node.format).bytes == 2;
    if (node.kind == Kind::may_round) return node.format == Format::f32;
    return node.kind == Kind::multiply || node.kind == Kind::add || node.kind == Kind::sigmoid ||
           node.kind == Kind::erf;
  }

  template <class Values, class Rule>
  Values evaluate(std::span<const Values> leaves, Rule rule) const {
    std::vector<Values> values(steps_.size());
    const auto value_of = [&](int id) -> const Values& {
      const auto leaf = std::ranges::find(leaves_, id);
      return leaf != leaves_.end() ? leaves[leaf - leaves_.begin()]
                                   : values[std::ranges::find(steps_, id) - steps_.begin()];
    };
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      const Node& node = graph_[steps_[i]];
      const std::array arguments{value_of(node.arguments.front()), value_of(node.arguments.back())};
      values[i] = rule(node, std::span(arguments).first(node.arguments.size()));
    }
    return values.back();
  }

  const Graph& graph_;
  Arithmetic arithmetic_;
  std::vector<int> leaves_;
  std::vector<int> steps_;
};

// A factor for each of these rows, or for each column.
Balls factor_of(Frame& frame, const Graph& graph, int node, Span rows, Arithmetic arithmetic) {
  const Box whole = Box::whole(graph[node].shape);
  const Box box = whole.count[0] == 1 ? whole : whole.with(0, rows);
  const Block block = Evaluator(frame, graph, {{node, box}}, {arithmetic}).whole(frame);
  bool is_f32 = true;
  for (Index i = 0; is_f32 && i < box.size(); ++i)
    is_f32 = block.radius[i] == 0 && block.mid[i] == static_cast<float>(block.mid[i]);
  return {.rows = box.count[0],
          .columns = box.count[1],
          .mid = block.mid,
          .radius = is_f32 ? nullptr : block.radius,
          .storage = block.storage};
}

void expect_rows(Frame& frame, const Graph& graph, const Output& output, const Ending& ending, Span rows,
                 Arithmetic arithmetic) {
  const Shape& shape = graph[output.node()].shape;
  std::map<int, Balls> factors;
  for (const int leaf : ending.leaves()) {
    if (graph[leaf].shape != shape) factors[leaf] = factor_of(frame, graph, leaf, rows, arithmetic);
  }
  const TileFormula formula{std::cref(ending), std::cref(ending)};
  const Index height = ceil_div(elementwise_region, shape[1]);
  std::vector<Target> unsettled;
  for (Index i = 0; i * height < rows.count; ++i) {
    const Span some = piece_of(rows, i, height);
    std::vector<Balls> values(ending.leaves().size());
    std::vector<Argument> arguments;
    for (auto value = values.begin(); const int leaf : ending.leaves()) {
      const Node& node = graph[leaf];
      const bool is_shared = node.shape[0] != shape[0];
      *value = node.shape == shape ? frame.load(frame.call().op().find_operand(node.name).value()(some, all))
               : is_shared         ? factors[leaf]
                                   : factors[leaf].slice(piece(i, height, rows.count));
      arguments.emplace_back(*value++, is_shared);
    }
    if (!settle_formula(frame, output.operand()(some, all), formula, arguments))
      unsettled.push_back({output.node(), output.box().with(0, some)});
  }
  if (unsettled.empty()) return;
  Evaluator(frame, graph, unsettled, {arithmetic}).run(frame, [&](Frame& own, Index, Index, const Block& strip) {
    output.expect(own, strip, nullptr);
  });
}

}  // namespace

bool expect_if_gated_rows(Frame& frame, const Graph& graph, const Output& output, Arithmetic arithmetic) {
  const Shape& shape = graph[output.node()].shape;
  if (frame.effort() != Effort::screen || shape.size() != 2 || shape != frame.call().output(output.operand())->shape ||
      shape[1] < 32 || output.box().size() < 1 << 12 || info(output.rounding().format).bytes != 2)
    return false;
  const std::optional<Ending> ending = Ending::match(frame, graph, output.node(), arithmetic);
  if (!ending) return false;
  const Index height = 8 * ceil_div(elementwise_region, shape[1]);
  frame.parallel(ceil_div(shape[0], height), [&](Frame& own, Index task) {
    expect_rows(own, graph, output, *ending, piece(task, height, shape[0]), arithmetic);
  });
  return true;
}

}  // namespace radiance
