// Turns the results of a traced function into expectations.
#include <algorithm>

#include "radiance/core/expression.hpp"

namespace radiance {
namespace {

using Replacements = std::map<int, int>;

// The same expression on other values.
Expression replaced(Expression root, Replacements replacements) {
  Graph& graph = *root.graph;
  for (int id = replacements.begin()->first; id <= root.id; ++id) {
    Node node = graph[id];
    for (int& argument : node.arguments) argument = replacements.contains(argument) ? replacements[argument] : argument;
    if (node.arguments != graph[id].arguments && !replacements.contains(id)) replacements[id] = graph.add(node);
  }
  return {&graph, replacements.contains(root.id) ? replacements[root.id] : root.id};
}

// An output is judged by rounding both ends of its ball. That is far sharper than a rounding that may or may not come.
Expression without_last_rounding(Expression root, Format format) {
  Graph& graph = *root.graph;
  const auto is_last = [&](const Node& node) {
    return (node.kind == Kind::may_round || node.kind == Kind::round) && node.format == format && node.number == 0;
  };
  const auto follows = [&](const Node& node, std::size_t i) {
    return is_last(node) || (keeps_values(node) && passes_on(node, i));
  };
  std::vector<int> bare(root.id + 1, -1);
  bare[root.id] = 0;
  for (int id = root.id; id >= 0; --id) {
    for (std::size_t i = 0; bare[id] == 0 && i < graph[id].arguments.size(); ++i) {
      if (follows(graph[id], i)) bare[graph[id].arguments[i]] = 0;
    }
  }
  for (int id = 0; id <= root.id; ++id) {
    if (bare[id] < 0) continue;
    Node node = graph[id];
    for (std::size_t i = 0; i < node.arguments.size(); ++i) {
      if (follows(node, i)) node.arguments[i] = bare[node.arguments[i]];
    }
    bare[id] = is_last(node) ? node.arguments[0] : node.arguments == graph[id].arguments ? id : graph.add(node);
  }
  return {&graph, bare[root.id]};
}

// The node that a result merely rearranges or converts, and the kernel's own output in that node's shape.
std::pair<Expression, Expression> source_and_given(const TracedResult& result) {
  Expression source = result.value;
  Expression given = operand(*source.graph, Kind::given, result.name, result.format, source.shape());
  for (;;) {
    const Node node = source.node();
    const bool converts = node.kind == Kind::to_integer && (*source.graph)[node.arguments[0]].is_integer;
    if (node.kind != Kind::reshape && node.kind != Kind::permute && !converts) return {source, given};
    source.id = node.arguments[0];
    Shape back(node.kind == Kind::permute ? node.integers.size() : 0);
    for (Index axis = 0; axis < std::ssize(back); ++axis) back[node.integers[axis]] = axis;
    given = node.kind == Kind::permute ? permute(given, back) : reshape(given, source.shape());
  }
}

void follow_choice(std::vector<TracedResult>& results, std::size_t which) {
  const auto [source, given] = source_and_given(results[which]);
  const Node indices = source.node();
  if (indices.kind != Kind::top_indices) return;
  const Expression scores{source.graph, indices.arguments[0]};
  const Expression chosen = selection(scores, given, indices.integers[1] != 0);
  Replacements replacements{{source.id, chosen.id}};
  for (int id = 0, end = source.graph->size(); id < end; ++id) {
    const Node& node = (*source.graph)[id];
    if (node.kind == Kind::top_values && node.arguments == indices.arguments && node.integers == indices.integers)
      replacements[id] = gather(scores, {-1}, {chosen}).id;
  }
  for (TracedResult& result : results) result.value = replaced(result.value, replacements);
}

void follow_scale(std::vector<TracedResult>& results, const TracedResult& scale) {
  if (!is_float(scale.format) || info(scale.format).bytes == 1) return;
  auto [source, given] = source_and_given(scale);
  if (source.node().kind <= Kind::positions) return;
  const Replacements replacements{{source.id, stored_scale(given, scale.format).id}};
  for (TracedResult& codes : results) {
    if (info(codes.format).bytes == 1 && element_count(codes.value.shape()) > element_count(source.shape()))
      codes.value = replaced(codes.value, replacements);
  }
}

}  // namespace

void expect_results(std::vector<TracedResult> results) {
  for (std::size_t i = 0; i < results.size(); ++i) follow_choice(results, i);
  for (const TracedResult& result : results) follow_scale(results, result);
  for (const auto& [output, value, format] : results) {
    value.graph->is_traced = true;
    value.graph->expect({output, without_last_rounding(value, format).id});
  }
}

}  // namespace radiance
