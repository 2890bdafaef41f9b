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
      const std::optional<Block> stored = stored_view(graph, frame.call(), id);
      if (node.is_integer || (stored && info(stored->format).bytes > 4)) return std::nullopt;
      if (node.shape != graph[root].shape || stored) {
        ending.leaves_.push_back(id);
      } else if (has_rule(node)) {
        ending.steps_.insert(ending.steps_.begin(), id);
        open.insert(node.arguments.begin(), node.arguments.end());
      } else {
        return std::nullopt;
      }
    }
    // A sum of two operands is too often a tie.
    const bool only_adds = std::ranges::all_of(ending.steps_, [&](int id) { return graph[id].kind == Kind::add; });
    return only_adds ? std::nullopt : std::optional(ending);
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
      if (node.kind == Kind::subtract) return x[0] + -x[1];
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
    return node.kind == Kind::multiply || node.kind == Kind::add || node.kind == Kind::subtract ||
           node.kind == Kind::sigmoid || node.kind == Kind::erf;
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

// A leaf over some rows, along the first axis.
class Leaf {
 public:
  Leaf(Frame& frame, const Graph& graph, int node, const Shape& output, Span rows, Arithmetic arithmetic)
      : whole_(Box::whole(graph[node].shape)), flushes_f16_(frame.uses(step::flush_f16)) {
    if (graph[node].shape == output) {
      block_ = stored_view(graph, frame.call(), node).value();
      return;
    }
    const Box box = is_shared() ? whole_ : whole_.with(0, rows);
    block_ = Evaluator(frame, graph, {{node, box}}, {arithmetic}).whole(frame);
    bool is_f32 = true;
    for (Index i = 0; is_f32 && i < box.size(); ++i)
      is_f32 = block_.radius[i] == 0 && block_.mid[i] == static_cast<float>(block_.mid[i]);
    if (is_f32) block_.radius = block_.variance = nullptr;
  }

  bool is_shared() const { return whole_.count[0] == 1; }

  /// For a box of the output.
  Balls at(Box box) const {
    for (int axis = 0; axis < box.rank; ++axis) box = whole_.count[axis] == 1 ? box.with(axis, {0, 1}) : box;
    const Block values = dense(loaded(block_.part(box), flushes_f16_));
    return {.rows = box.count[0],
            .columns = box.count[box.rank - 1],
            .mid = values.mid,
            .radius = values.radius,
            .storage = values.storage};
  }

 private:
  Box whole_;
  bool flushes_f16_;
  Block block_;
};

// A region is `height` rows of one head.
void expect_rows(Frame& frame, const Graph& graph, const Output& output, const Ending& ending, Span rows, Index height,
                 Arithmetic arithmetic) {
  const Shape& shape = graph[output.node()].shape;
  std::vector<Leaf> leaves;
  for (const int node : ending.leaves()) leaves.emplace_back(frame, graph, node, shape, rows, arithmetic);
  const TileFormula formula{std::cref(ending), std::cref(ending)};
  const Index heads = shape.size() == 3 ? shape[1] : 1;
  std::vector<Target> unsettled;
  for (Index i = 0; i / heads * height < rows.count; ++i) {
    Box box = output.box().with(0, piece_of(rows, i / heads, height));
    if (shape.size() == 3) box = box.with(1, {i % heads, 1});
    std::vector<Balls> values(leaves.size());
    std::vector<Argument> arguments;
    for (auto value = values.begin(); const Leaf& leaf : leaves)
      arguments.emplace_back(*value++ = leaf.at(box), leaf.is_shared());
    if (!settle_formula(frame, output.region(box), formula, arguments)) unsettled.push_back({output.node(), box});
  }
  if (unsettled.empty()) return;
  Evaluator(frame, graph, unsettled, {arithmetic}).run(frame, [&](Frame& own, Index, Index, const Block& strip) {
    output.expect(own, strip, nullptr);
  });
}

}  // namespace

bool expect_if_gated_rows(Frame& frame, const Graph& graph, const Output& output, Arithmetic arithmetic) {
  const Shape& shape = graph[output.node()].shape;
  if (frame.effort() != Effort::screen || (shape.size() != 2 && shape.size() != 3) || shape.back() < 32 ||
      shape[0] * shape.back() < 1 << 12 || info(output.rounding().format).bytes != 2)
    return false;
  const std::optional<Ending> ending = Ending::match(frame, graph, output.node(), arithmetic);
  if (!ending) return false;
  const Index height = ceil_div(elementwise_region, shape.back());
  const Index band = height * (shape.size() == 3 ? ceil_div(8, shape[1]) : 8);
  frame.parallel(ceil_div(shape[0], band), [&](Frame& own, Index task) {
    expect_rows(own, graph, output, *ending, piece(task, band, shape[0]), height, arithmetic);
  });
  return true;
}

}  // namespace radiance
