#include "variation.hpp"

#include <algorithm>

#include "radiance/core/expression.hpp"

namespace radiance {
namespace {

constexpr Index elements_in_focus = 2048;

Expression losing(Expression x, double share) { return convert(Kind::may_round, x, Format::f32, share); }

// A number that may lose a small share of itself, less that number, is a ball around zero.
Expression give_or_take(Expression x, double amount) {
  constexpr double share = 0x1p-20;
  return amount == 0 ? x : x + (losing(x.real(amount / share), share) - x.real(amount / share));
}

Expression loosened(Expression x, double steps, double absolute = 0) {
  return give_or_take(leeway().share > 0 ? losing(x, leeway().after(steps)) : x, absolute + steps * leeway().floor);
}

// A product with one loses nothing. A log-sum-exp may be any size, so a share of it could hide whole terms of its sum.
bool gets_no_leeway(const Graph& graph, const Node& node) {
  return std::ranges::any_of(node.arguments, [&](int id) {
    while (is_view(graph[id].kind)) id = graph[id].arguments[0];
    return node.kind == Kind::multiply ? graph[id].kind == Kind::constant && graph[id].number == 1
                                       : node.kind == Kind::add && graph[id].kind == Kind::midpoint;
  });
}

Expression with_leeway(Expression x) {
  using enum Kind;
  const Node node = x.node();
  if (node.is_integer || gets_no_leeway(*x.graph, node)) return x;
  switch (node.kind) {
    case input:  // An op of the catalogue says itself which of its inputs may have 16 bits.
      return node.format == Format::f32 && x.graph->is_traced ? loosened(x, 1) : x;
    case sigmoid:
      return loosened(x, Leeway::sigmoid_steps, leeway().sigmoid);
    case softplus:  // Rounding 1 + e^x moves the logarithm by the whole share.
      return loosened(x, Leeway::softplus_steps, leeway().share);
    case rsqrt:
    case divide:  // It may be a reciprocal and a product.
      return loosened(x, Leeway::rsqrt_steps);
    case softmax:  // An exp, the terms of the sum, that sum, and a division.
      return loosened(x, 4);
    default:
      const std::array rounding{exp, log, sqrt, sin, cos, erf, add, subtract, multiply, sum, running_sum, product};
      return std::ranges::count(rounding, node.kind) > 0 ? loosened(x, 1) : x;
  }
}

// Each term of a short sum may pass through every addition. A product of 16-bit factors may have 16-bit partials.
void loosen_terms(Graph& graph, Node& node) {
  if (leeway().share == 0 || node.is_integer) return;
  if (node.kind != Kind::sum && node.kind != Kind::running_sum && node.kind != Kind::product) return;
  const Expression terms{&graph, node.arguments[0]};
  if (terms.extent(-1) <= Leeway::short_sum) {
    node.arguments[0] = loosened(terms, static_cast<double>(terms.extent(-1))).id;
  } else if (node.kind == Kind::product && node.format != Format::f32 && node.integers[0] == 0) {
    node.integers = {static_cast<Index>(Summation::narrow_partials)};
  }
}

void lose_terms(Graph& graph, Node& node, LostTerms lost) {
  if (node.is_integer || (node.kind != Kind::sum && node.kind != Kind::product)) return;
  const Index terms = graph[node.arguments[0]].shape.back();
  if (lost.tile == LostTerms::only_in_count) {
    const double factor = static_cast<double>(terms) / static_cast<double>(terms - 1);
    if (node.kind == Kind::sum && terms > 1) node.arguments[0] = (Expression{&graph, node.arguments[0]} * factor).id;
    return;
  }
  const Span kept = lost.tile == LostTerms::first ? Span{1, terms - 1} : Span{0, (terms - 1) / lost.tile * lost.tile};
  for (Index side = 0; kept.count > 0 && side < std::ssize(node.arguments); ++side)
    node.arguments[side] = slice({&graph, node.arguments[side]}, -1 - side, kept.begin, kept.count).id;
}

// Cuts the expectation down to whole rows around the element. False if it does not hold that.
bool bring_into_focus(Graph& graph, Expectation& expectation, const Shape& index, Index room) {
  Expression part{&graph, expectation.node};
  for (Index axis = part.rank() - 1; axis >= 0; --axis) {
    const Index extent = part.extent(axis);
    const Index at = axis < std::ssize(index) ? index[axis] - expectation.origin[axis] : 0;
    if (at < 0 || at >= extent) return false;
    const Index count = std::min(extent, room);
    const Index first = std::min(at / count * count, extent - count);
    if (count < extent) part = slice(part, axis, first, count);
    expectation.origin[axis] += first;
    room /= count;
  }
  expectation.node = part.id;
  return true;
}

}  // namespace

std::optional<Graph> varied(const Graph& graph, const Frame& frame, std::vector<Expectation>& wanted) {
  const Variation& variation = frame.variation();
  if (!variation.focus && variation.gains.empty() && !variation.lost && leeway().sigmoid == 0) return std::nullopt;
  Graph result = graph.without_nodes();
  std::vector<int> numbers;
  for (int id = 0; id < graph.size(); ++id) {
    Node node = graph[id];
    for (int& argument : node.arguments) argument = numbers[argument];
    if (variation.lost) lose_terms(result, node, *variation.lost);
    loosen_terms(result, node);
    numbers.push_back(with_leeway({&result, result.add(node)}).id);
  }
  std::vector<Expectation> kept;
  for (Expectation expectation : wanted) {
    const int operand = frame.call().op().find_operand(expectation.output).value().id;
    expectation.node = numbers[expectation.node];
    if (const auto gain = variation.gains.find(operand); gain != variation.gains.end())
      expectation.node = losing(Expression{&result, expectation.node} * gain->second.factor, gain->second.doubt).id;
    // Those that are out of focus still decide how the graph is judged.
    result.expect(expectation);
    const std::optional<Focus>& focus = variation.focus;
    const Index room = std::clamp<Index>(frame.call().output({operand})->size() / 8, 1, elements_in_focus);
    if (!focus || (focus->operand.id == operand && bring_into_focus(result, expectation, focus->index, room)))
      kept.push_back(std::move(expectation));
  }
  wanted = std::move(kept);
  return result;
}

}  // namespace radiance
