#include "ending.hpp"

#include <algorithm>

namespace radiance {
namespace {

// Enclosures widen with each step, so longer endings settle little.
constexpr int most_steps = 100;

bool has_rule(const Node& node) {
  if (node.kind == Kind::round) return info(node.format).bytes == 2;
  if (node.kind == Kind::may_round) return node.format == Format::f32;
  return node.kind == Kind::multiply || node.kind == Kind::add || node.kind == Kind::subtract ||
         node.kind == Kind::sigmoid || node.kind == Kind::erf;
}

}  // namespace

std::optional<Ending> Ending::match(const Call& call, const Graph& graph, int root, Arithmetic arithmetic) {
  Ending ending(graph, arithmetic);
  if (!ending.step_of(call, graph[root].shape, {root}, 0)) return std::nullopt;
  // A sum of two operands is too often a tie.
  const bool only_adds = std::ranges::all_of(ending.steps_, [&](const Step& step) {
    return step.arguments.empty() || graph[step.term.node].kind == Kind::add;
  });
  return only_adds && !ending.is_copy() ? std::nullopt : std::optional(ending);
}

// A slice of columns is handed down to the leaves, as where a normalised head is cut in two.
std::optional<int> Ending::step_of(const Call& call, const Shape& output, Term term, int depth) {
  const Node& node = graph_[term.node];
  if (node.shape.size() != output.size() || std::max<Index>(depth, std::ssize(steps_)) > most_steps)
    return std::nullopt;
  if (node.shape.back() == 1) term = {term.node};
  if (const auto known = std::ranges::find(steps_, term, &Step::term); known != steps_.end())
    return static_cast<int>(known - steps_.begin());
  const std::optional<Block> stored = stored_view(graph_, call, term.node);
  if (node.is_integer || (stored && info(stored->format).bytes > 4)) return std::nullopt;
  Step step{term};
  if (stored || node.shape.back() == 1 || !std::equal(output.begin(), output.end() - 1, node.shape.begin())) {
    leaves_.push_back(term);
  } else if (node.kind == Kind::slice && node.integers[0] + 1 == std::ssize(output)) {
    const auto [first, stride] = std::pair(node.integers[1], node.integers[3]);
    return step_of(call, output, {node.arguments[0], first + term.first * stride, term.step * stride}, depth + 1);
  } else if (has_rule(node)) {
    for (const int argument : node.arguments) {
      const std::optional<int> earlier = step_of(call, output, {argument, term.first, term.step}, depth + 1);
      if (!earlier) return std::nullopt;
      step.arguments.push_back(*earlier);
    }
  } else {
    return std::nullopt;
  }
  steps_.push_back(std::move(step));
  return static_cast<int>(steps_.size()) - 1;
}

bool Ending::has(Kind kind) const {
  return std::ranges::any_of(
      steps_, [&](const Step& step) { return !step.arguments.empty() && graph_[step.term.node].kind == kind; });
}

template <class Values, class Rule>
Values Ending::evaluate(const std::vector<Values>& leaves, Rule rule) const {
  std::vector<Values> values;
  values.reserve(steps_.size());
  for (auto leaf = leaves.begin(); const Step& step : steps_) {
    const std::vector<int>& of = step.arguments;
    values.push_back(of.empty() ? *leaf++ : rule(graph_[step.term.node], values[of.front()], values[of.back()]));
  }
  return values.back();
}

// A long sum's radius would leave a third of the outputs in doubt. Without a rounding on the way it moves no midpoint,
// and a rounded midpoint is accepted at any radius. So a row's factor keeps only its error in f32.
Enclosures Ending::operator()(std::vector<Enclosures> leaves) const {
  if (!has(Kind::round)) {
    for (Enclosures& leaf : leaves) leaf.relative = std::min(leaf.relative, 0x1p-23);
  }
  return evaluate(leaves, [&](const Node& node, const Enclosures& x, const Enclosures& y) {
    if (node.kind == Kind::multiply) return x * y;
    if (node.kind == Kind::add) return x + y;
    if (node.kind == Kind::subtract) return x - y;
    if (node.kind == Kind::erf) return erf(x);
    if (node.kind == Kind::may_round) return losing(x, std::max(node.number, 0x1p-24));
    return node.kind == Kind::sigmoid ? sigmoid(x) : narrow(x, {node.format, arithmetic_.rounding});
  });
}

Block Ending::operator()(const std::vector<Block>& leaves) const {
  return evaluate(leaves, [&](const Node& node, const Block& x, const Block& y) {
    const std::array arguments{x, y};
    return apply(node, std::span(arguments).first(node.arguments.size()), x.box, arithmetic_);
  });
}

}  // namespace radiance
