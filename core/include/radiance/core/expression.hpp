// Writes graphs as mathematics. Shapes broadcast as in NumPy, and a negative axis counts from the end.
#pragma once

#include "radiance/core/graph.hpp"

namespace radiance {

/// A node, with the graph that it is in.
struct Expression {
  Graph* graph = nullptr;
  int id = -1;

  const Node& node() const { return (*graph)[id]; }
  Shape shape() const { return node().shape; }
  Index rank() const { return std::ssize(node().shape); }
  Index extent(Index axis) const { return node().shape.at(axis < 0 ? axis + rank() : axis); }
  /// A number in the same graph. A real one reaches a kernel rounded to f32.
  Expression real(double value) const;
  Expression integer(Index value) const;
};

/// `kind` is input or given.
Expression operand(Graph& graph, Kind kind, const std::string& name, Format format, const Shape& shape);
Expression constant(Graph& graph, double value, bool is_integer);
Expression positions(Graph& graph, Index count);

/// One extent may be -1, for whatever is left.
Expression reshape(Expression x, Shape shape);
Expression permute(Expression x, const Shape& axes);
Expression move_axis(Expression x, Index from, Index to);
inline Expression transpose(Expression x) { return move_axis(x, -1, -2); }
Expression expand(Expression x, const Shape& shape);
Expression slice(Expression x, Index axis, Index first, Index count, Index step = 1);
Expression concatenate(const std::vector<Expression>& parts, Index axis);
/// Each index has the rank of the source.
Expression gather(Expression source, const Shape& axes, const std::vector<Expression>& indices);
Expression scatter(Expression base, Index axis, Expression index, Expression values, bool adds,
                   Format sums = Format::f32);

/// Any elementwise kind that needs no format.
Expression elementwise(Kind kind, std::vector<Expression> arguments);
/// `kind` is may_round, round or to_integer.
Expression convert(Kind kind, Expression x, Format format, double lost_share = 0);
/// The largest power of two up to `factor * x`, for positive values.
Expression binade(Expression x, double factor);
Expression reinterpret(Expression x, Format from, Format to);
/// `kind` is sum, max, running_sum or softmax. The axis stays.
Expression along(Kind kind, Expression x, Index axis);
/// The largest values, and their indices.
std::pair<Expression, Expression> top(Expression scores, Index axis, Index count, bool is_sorted);
/// The kernel's own choice of the largest scores along the last axis, where the scores' errors allow it.
Expression selection(Expression scores, Expression chosen, bool is_sorted);
Expression product(Expression left, Expression right, Summation summation = Summation::in_f32,
                   Format narrow = Format::f32);

inline Expression operator+(Expression a, Expression b) { return elementwise(Kind::add, {a, b}); }
inline Expression operator-(Expression a, Expression b) { return elementwise(Kind::subtract, {a, b}); }
inline Expression operator*(Expression a, Expression b) { return elementwise(Kind::multiply, {a, b}); }
inline Expression operator/(Expression a, Expression b) { return elementwise(Kind::divide, {a, b}); }
inline Expression operator<(Expression a, Expression b) { return elementwise(Kind::less, {a, b}); }
inline Expression operator<=(Expression a, Expression b) { return elementwise(Kind::less_equal, {a, b}); }
inline Expression operator+(Expression a, double b) { return a + a.real(b); }
inline Expression operator*(Expression a, double b) { return a * a.real(b); }
inline Expression operator/(Expression a, double b) { return a / a.real(b); }
inline Expression operator-(Expression x) { return elementwise(Kind::negate, {x}); }

inline Expression abs(Expression x) { return elementwise(Kind::abs, {x}); }
inline Expression exp(Expression x) { return elementwise(Kind::exp, {x}); }
inline Expression log(Expression x) { return elementwise(Kind::log, {x}); }
inline Expression rsqrt(Expression x) { return elementwise(Kind::rsqrt, {x}); }
inline Expression floor(Expression x) { return elementwise(Kind::floor, {x}); }
inline Expression sigmoid(Expression x) { return elementwise(Kind::sigmoid, {x}); }
inline Expression softplus(Expression x) { return elementwise(Kind::softplus, {x}); }
inline Expression maximum(Expression a, Expression b) { return elementwise(Kind::maximum, {a, b}); }
inline Expression minimum(Expression a, Expression b) { return elementwise(Kind::minimum, {a, b}); }
inline Expression clamp(Expression x, double low, double high) {
  return minimum(maximum(x, x.real(low)), x.real(high));
}
inline Expression may_round(Expression x, Format format) { return convert(Kind::may_round, x, format); }
inline Expression select(Expression test, Expression a, Expression b) {
  return elementwise(Kind::select, {test, a, b});
}
inline Expression sum(Expression x, Index axis = -1) { return along(Kind::sum, x, axis); }
inline Expression max(Expression x, Index axis = -1) { return along(Kind::max, x, axis); }
inline Expression softmax(Expression x, Index axis = -1) { return along(Kind::softmax, x, axis); }

// These have the errors of their formulas, which are the least accurate that kernels use.
inline Expression mean(Expression x, Index axis = -1) { return sum(x, axis) / static_cast<double>(x.extent(axis)); }
inline Expression silu(Expression x) { return x * sigmoid(x); }
inline Expression tanh(Expression x) { return sigmoid(x * 2) * 2 + -1; }
/// The largest value, kept finite and taken as exact, to subtract before an exp.
Expression shift_of(Expression x, Index axis);
Expression log_sum_exp(Expression x, Index axis = -1);

/// A scale as a kernel stored it in `format`, with what its codes may have been made from instead.
Expression stored_scale(Expression given, Format format);

/// One result of a traced function.
struct TracedResult {
  std::string name;
  Expression value;
  Format format;
};
/// Expects them. A last rounding becomes the output's own, indices may be any legal choice, and what follows from
/// indices or from a scale follows from the kernel's own.
void expect_results(std::vector<TracedResult> results);

}  // namespace radiance
