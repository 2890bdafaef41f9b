#include "radiance/core/expression.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "radiance/core/error.hpp"

namespace radiance {
namespace {

Expression add(Node node, const std::vector<Expression>& arguments) {
  for (const Expression& argument : arguments) node.arguments.push_back(argument.id);
  return {arguments.at(0).graph, arguments[0].graph->add(std::move(node))};
}

Index counted(Expression x, Index axis) {
  if (axis < -x.rank() || axis >= x.rank())
    throw InputError(to_string(x.shape()) + " has no axis " + std::to_string(axis));
  return axis < 0 ? axis + x.rank() : axis;
}

Expression with_rank(Expression x, Index rank) {
  Shape shape = x.shape();
  shape.insert(shape.begin(), std::max<Index>(rank - x.rank(), 0), 1);
  return reshape(x, shape);
}

std::vector<Expression> with_one_rank(std::vector<Expression> all) {
  const Index rank = std::ranges::max(all, {}, &Expression::rank).rank();
  for (Expression& x : all) x = with_rank(x, rank);
  return all;
}

}  // namespace

Expression Expression::real(double value) const { return constant(*graph, value, false); }
Expression Expression::integer(Index value) const { return constant(*graph, static_cast<double>(value), true); }

Expression operand(Graph& graph, Kind kind, const std::string& name, Format format, const Shape& shape) {
  return {&graph, graph.add({.kind = kind, .integers = shape, .format = format, .name = name})};
}

Expression constant(Graph& graph, double value, bool is_integer) {
  return {&graph,
          graph.add({.kind = Kind::constant, .format = is_integer ? Format::i64 : Format::f32, .number = value})};
}

Expression positions(Graph& graph, Index count) {
  return {&graph, graph.add({.kind = Kind::positions, .integers = {count}})};
}

Expression reshape(Expression x, Shape shape) {
  if (const auto rest = std::ranges::find(shape, -1); rest != shape.end())
    *rest = element_count(x.shape()) / std::max<Index>(-element_count(shape), 1);
  // Axes that are merged and split again would tie a tile to whole rows of the merged axis.
  if (x.node().kind == Kind::reshape) x.id = x.node().arguments[0];
  return shape == x.shape() ? x : add({.kind = Kind::reshape, .integers = shape}, {x});
}

Expression permute(Expression x, const Shape& axes) {
  Shape own;
  for (const Index axis : axes) own.push_back(counted(x, axis));
  return std::ranges::is_sorted(own) ? x : add({.kind = Kind::permute, .integers = own}, {x});
}

Expression move_axis(Expression x, Index from, Index to) {
  Shape axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::erase(axes, counted(x, from));
  axes.insert(axes.begin() + counted(x, to), counted(x, from));
  return permute(x, axes);
}

Expression expand(Expression x, const Shape& shape) {
  x = with_rank(x, std::ssize(shape));
  return shape == x.shape() ? x : add({.kind = Kind::expand, .integers = shape}, {x});
}

Expression slice(Expression x, Index axis, Index first, Index count, Index step) {
  if (first == 0 && step == 1 && count == x.extent(counted(x, axis))) return x;
  return add({.kind = Kind::slice, .integers = {counted(x, axis), first, count, step}}, {x});
}

Expression concatenate(const std::vector<Expression>& parts, Index axis) {
  return parts.size() == 1 ? parts[0]
                           : add({.kind = Kind::concatenate, .integers = {counted(parts.at(0), axis)}}, parts);
}

Expression gather(Expression source, const Shape& axes, const std::vector<Expression>& indices) {
  Node node{.kind = Kind::gather};
  for (const Index axis : axes) node.integers.push_back(counted(source, axis));
  std::vector arguments{source};
  arguments.insert(arguments.end(), indices.begin(), indices.end());
  return add(std::move(node), arguments);
}

Expression scatter(Expression base, Index axis, Expression index, Expression values, bool adds, Format sums) {
  return add({.kind = Kind::scatter, .integers = {counted(base, axis), adds ? 1 : 0}, .format = sums},
             {base, index, values});
}

Expression elementwise(Kind kind, std::vector<Expression> arguments) {
  return add({.kind = kind}, with_one_rank(std::move(arguments)));
}

Expression convert(Kind kind, Expression x, Format format, double lost_share) {
  const bool has_it = x.node().holds == format || info(x.node().holds).bytes == 1;
  if (kind == Kind::may_round && has_it && lost_share == 0 && !x.node().is_integer) return x;
  return add({.kind = kind, .format = format, .number = lost_share}, {x});
}

Expression binade(Expression x, double factor) { return add({.kind = Kind::binade, .number = factor}, {x}); }

Expression reinterpret(Expression x, Format from, Format to) {
  return add({.kind = Kind::reinterpret, .format = to, .name = std::string(name(from))}, {x});
}

Expression along(Kind kind, Expression x, Index axis) {
  return move_axis(add({.kind = kind}, {move_axis(x, axis, -1)}), -1, axis);
}

std::pair<Expression, Expression> top(Expression scores, Index axis, Index count, bool is_sorted) {
  const Expression lines = move_axis(scores, axis, -1);
  const auto of = [&](Kind kind) {
    return move_axis(add({.kind = kind, .integers = {count, is_sorted ? 1 : 0}}, {lines}), -1, axis);
  };
  return {of(Kind::top_values), of(Kind::top_indices)};
}

Expression selection(Expression scores, Expression chosen, bool is_sorted) {
  return add({.kind = Kind::selection, .integers = {chosen.extent(-1), is_sorted ? 1 : 0}}, {scores, chosen});
}

Expression product(Expression left, Expression right, Summation summation, Format narrow) {
  return add({.kind = Kind::product, .integers = {static_cast<Index>(summation)}, .format = narrow},
             with_one_rank({left, right}));
}

// So a line with nothing but masks sums to zero.
Expression shift_of(Expression x, Index axis) {
  return elementwise(Kind::midpoint, {maximum(max(x, axis), x.real(-0x1p126))});
}

Expression log_sum_exp(Expression x, Index axis) {
  const Expression shift = shift_of(x, axis);
  return log(sum(exp(x - shift), axis)) + shift;
}

// A kernel may take its codes from the scale before that is rounded for storing, or from a reciprocal that it makes
// with a fast division of its own. Each of the two divisions is within 2.5 ULPs, or 5 * 2^-24.
Expression stored_scale(Expression given, Format format) {
  return convert(Kind::may_round, given, Format::f32, std::max(ulp(format, 1) / 2, 10 * 0x1p-24));
}

}  // namespace radiance
