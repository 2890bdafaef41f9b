#include "pruning.hpp"

#include <algorithm>
#include <utility>

namespace radiance {
namespace {

bool joins_alike(const Graph& graph, const Node& scatter) {
  const Index axis = scatter.integers[0];
  const Node& indices = graph[scatter.arguments[1]];
  const Node& values = graph[scatter.arguments[2]];
  const auto joins = [&](const Node& node) { return node.kind == Kind::concatenate && node.integers[0] == axis; };
  const auto extent = [&](int part) { return graph[part].shape[axis]; };
  return joins(indices) && joins(values) && std::ranges::equal(indices.arguments, values.arguments, {}, extent, extent);
}

// At least one, so that there is something to join.
std::vector<std::size_t> parts_that_hit(Frame& frame, const Graph& graph, const Node& scatter, Span needed,
                                        Arithmetic arithmetic) {
  const Index axis = scatter.integers[0];
  const int joined = scatter.arguments[1];
  const Box whole = Box::whole(graph[joined].shape);
  const Block all = Evaluator(frame, graph, {{joined, whole}}, {arithmetic}).whole(frame);
  std::vector<std::size_t> hitting;
  Span span{0, 0};
  for (std::size_t part = 0; part < graph[joined].arguments.size(); ++part) {
    span = {span.end(), graph[graph[joined].arguments[part]].shape[axis]};
    const Block own = dense(all.part(whole.with(axis, span)));
    bool may_hit = false;
    for (Index i = 0; i < own.box.size(); ++i) {
      const bool is_before = own.mid[i] >= 0 && own.mid[i] < static_cast<double>(needed.begin);
      may_hit |= own.radius[i] != 0 || !(is_before || own.mid[i] >= static_cast<double>(needed.end()));
    }
    if (may_hit) hitting.push_back(part);
  }
  return hitting.empty() ? std::vector<std::size_t>{0} : hitting;
}

}  // namespace

std::optional<std::pair<Graph, int>> without_missing_parts(Frame& frame, const Graph& graph, const Target& target,
                                                           Arithmetic arithmetic) {
  const Subgraph all(graph, target.node, {}, [](int) { return nullptr; });
  const Subgraph::Boxes boxes = all.needs(target.box);
  std::map<int, std::vector<std::size_t>> kept;
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    const Node& node = graph[all.steps()[i].node];
    if (node.kind != Kind::scatter || !boxes[i] || !joins_alike(graph, node)) continue;
    std::vector<std::size_t> parts = parts_that_hit(frame, graph, node, (*boxes[i])[node.integers[0]], arithmetic);
    if (parts.size() < graph[node.arguments[1]].arguments.size()) kept[all.steps()[i].node] = std::move(parts);
  }
  if (kept.empty()) return std::nullopt;
  Graph result = graph.without_nodes();
  std::vector<int> numbers;
  for (int id = 0; id <= target.node; ++id) {
    Node node = graph[id];
    for (int& argument : node.arguments) argument = numbers[argument];
    for (std::size_t side = 1; kept.contains(id) && side <= 2; ++side) {
      Node joined = result[node.arguments[side]];
      const std::vector<int> parts = std::exchange(joined.arguments, {});
      for (const std::size_t part : kept[id]) joined.arguments.push_back(parts[part]);
      node.arguments[side] = result.add(joined);
    }
    numbers.push_back(result.add(node));
  }
  return std::pair(std::move(result), numbers.back());
}

}  // namespace radiance
