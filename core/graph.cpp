// What makes a node well formed. A graph in a file is read through these checks too.
#include "radiance/core/graph.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "radiance/core/error.hpp"

namespace radiance {
namespace {

const std::vector<std::string>& kind_names() {
  static const std::vector<std::string> names = split(
      "input given constant positions reshape permute expand slice concatenate gather scatter negate abs exp log sqrt "
      "rsqrt sin cos erf sigmoid softplus floor nearest binade is_nan midpoint may_round round to_integer reinterpret "
      "add "
      "subtract multiply divide maximum minimum less less_equal equal bit_and select sum max running_sum softmax "
      "top_values top_indices selection product",
      " ");
  return names;
}

// No product of two such numbers, or of one and an axis, overflows in a check below.
constexpr Index longest_axis = Index{1} << 31;
constexpr double most_elements = 0x1p48;

class Checker {
 public:
  Checker(const Graph& graph, const Node& node) : graph_(graph), node_(node), integers_(node.integers) {
    for (const int argument : node.arguments) require(argument >= 0 && argument < graph.size(), "earlier arguments");
    for (const Index value : integers_) require(value >= -longest_axis && value <= longest_axis, "axes up to 2^31");
  }

  Shape shape() const {
    Shape result = unchecked_shape();
    check_size(result);
    return result;
  }

 private:
  void require(bool holds, std::string_view what) const {
    if (holds) return;
    std::vector<std::string> shapes;
    for (const int argument : node_.arguments) {
      if (argument >= 0 && argument < graph_.size() && shapes.size() < 8)
        shapes.push_back(to_string(graph_[argument].shape));
    }
    throw InputError(fmt::format("{}({}) needs {}", name(node_.kind), join(shapes, ", "), what));
  }

  void check_size(const Shape& shape) const {
    require(shape.size() <= Graph::max_rank, "at most 8 axes");
    double elements = 1;
    for (const Index extent : shape) {
      require(extent >= 0 && extent <= longest_axis, "axes from 0 to 2^31");
      elements *= static_cast<double>(std::max<Index>(extent, 1));
    }
    require(elements <= most_elements, "at most 2^48 elements");
  }

  void takes(std::size_t arguments, std::optional<std::size_t> integers) const {
    require(node_.arguments.size() == arguments, fmt::format("{} arguments", arguments));
    if (integers) require(integers_.size() == integers, fmt::format("{} integers", *integers));
  }

  const Shape& of(std::size_t argument) const { return graph_[node_.arguments[argument]].shape; }

  Index axis(Index value) const {
    require(value >= 0 && value < std::ssize(of(0)), "an axis that it has");
    return value;
  }

  Shape broadcast(Shape left, const Shape& right) const {
    require(left.size() == right.size(), "equal ranks");
    for (std::size_t i = 0; i < left.size(); ++i) {
      require(left[i] == right[i] || left[i] == 1 || right[i] == 1, "shapes that broadcast");
      if (left[i] == 1) left[i] = right[i];
    }
    return left;
  }

  Shape broadcast_with_rest(Shape shape) const {
    for (std::size_t i = 1; i < node_.arguments.size(); ++i) shape = broadcast(shape, of(i));
    return shape;
  }

  static Shape with(Shape shape, Index axis, Index extent) {
    if (axis < std::ssize(shape)) shape[axis] = extent;
    return shape;
  }

  Shape unchecked_shape() const {
    const Kind kind = node_.kind;
    if (kind <= Kind::positions) {
      takes(0, kind <= Kind::given ? integers_.size() : kind == Kind::positions ? 1 : 0);
      return integers_;
    }
    require(!node_.arguments.empty(), "an argument");
    if (is_view(kind)) return view_shape();
    if (kind <= Kind::scatter) return moved_shape();
    if (is_elementwise(kind)) {
      takes(kind == Kind::select ? 3 : kind >= Kind::add ? 2 : 1, 0);
      check_formats();
      return broadcast_with_rest(of(0));
    }
    return kind == Kind::product ? product_shape() : line_shape();
  }

  Shape view_shape() const {
    takes(1, node_.kind == Kind::slice ? std::optional<std::size_t>(4) : std::nullopt);
    if (node_.kind == Kind::slice) {
      const Index extent = of(0)[axis(integers_[0])];
      const auto inside = [&](Index at) { return integers_[2] == 0 || (at >= 0 && at < extent); };
      require(inside(integers_[1]) && inside(integers_[1] + (integers_[2] - 1) * integers_[3]) && integers_[3] != 0,
              "positions that the axis has");
      return with(of(0), integers_[0], integers_[2]);
    }
    check_size(integers_);
    if (node_.kind == Kind::reshape) require(element_count(integers_) == element_count(of(0)), "as many elements");
    if (node_.kind == Kind::expand) require(broadcast(of(0), integers_) == integers_, "a larger shape");
    if (node_.kind != Kind::permute) return integers_;
    Shape result(of(0).size());
    std::iota(result.begin(), result.end(), 0);
    require(std::ranges::is_permutation(result, integers_), "each axis once");
    std::ranges::transform(integers_, result.begin(), [&](Index from) { return of(0)[from]; });
    return result;
  }

  Shape moved_shape() const {
    if (node_.kind == Kind::gather) {
      takes(integers_.size() + 1, std::nullopt);
      Shape shape = of(0);
      for (const Index each : integers_) {
        require(std::ranges::count(integers_, each) == 1, "each axis once");
        shape[axis(each)] = 1;
      }
      return broadcast_with_rest(shape);
    }
    const bool joins = node_.kind == Kind::concatenate;
    takes(joins ? node_.arguments.size() : 3, joins ? 1 : 2);
    const Index along = axis(integers_[0]);
    if (!joins) {
      const Shape written = broadcast(of(1), of(2));
      require(broadcast(with(written, along, 1), of(0)) == of(0) && of(1)[along] == of(2)[along], "values that fit");
      require(is_rounded_to(node_.format), "a float format");
      return of(0);
    }
    Index total = 0;
    for (std::size_t i = 0; i < node_.arguments.size(); ++i) {
      require(with(of(i), along, 0) == with(of(0), along, 0), "parts that agree on the other axes");
      total += of(i)[along];
    }
    return with(of(0), along, total);
  }

  static bool is_rounded_to(Format format) {
    return is_float(format) && format != Format::f64 && format != Format::e8m0;
  }

  void check_formats() const {
    const Kind kind = node_.kind;
    if (kind == Kind::may_round || kind == Kind::round)
      require(is_rounded_to(node_.format) && node_.number >= 0 && node_.number < 1, "a float format");
    if (kind == Kind::to_integer) require(!is_float(node_.format), "an integer format");
    if (kind != Kind::reinterpret) return;
    const std::optional<Format> from = parse_format(node_.name);
    require(from && info(*from).bytes == info(node_.format).bytes && info(*from).bytes < 8,
            "two formats of one size, up to 32 bits");
  }

  Shape line_shape() const {
    const Kind kind = node_.kind;
    const Index last = axis(std::ssize(of(0)) - 1);
    takes(kind == Kind::selection ? 2 : 1, kind >= Kind::top_values ? 2 : 0);
    if (kind == Kind::running_sum || kind == Kind::softmax) return of(0);
    const Index count = kind >= Kind::top_values ? integers_[0] : 1;
    require(kind == Kind::sum || count <= of(0)[last], "a longer axis");
    if (kind == Kind::selection) require(of(1) == with(of(0), last, count), "one index for each choice");
    return with(of(0), last, count);
  }

  Shape product_shape() const {
    takes(2, 1);
    const Index rows = axis(std::ssize(of(0)) - 2);
    require(of(0).size() == of(1).size() && of(0)[rows + 1] == of(1)[rows], "matrices whose inner axes agree");
    require(integers_[0] >= 0 && integers_[0] <= 2 && is_rounded_to(node_.format), "a known way of summing");
    return broadcast(with(of(0), rows + 1, 1), with(of(1), rows, 1));
  }

  const Graph& graph_;
  const Node& node_;
  const Shape& integers_;
};

bool gives_integers(const Graph& graph, const Node& node) {
  using enum Kind;
  const auto is_among = [&](std::initializer_list<Kind> kinds) { return std::ranges::count(kinds, node.kind) > 0; };
  if (is_among({input, given, constant, reinterpret})) return !is_float(node.format);
  if (is_among({positions, is_nan, to_integer, less, less_equal, equal, bit_and, top_indices, selection})) return true;
  if (is_among({exp, log, sqrt, rsqrt, sin, cos, erf, sigmoid, softplus, binade, may_round, round, softmax}))
    return false;
  for (std::size_t i = 0; i < node.arguments.size(); ++i) {
    if (passes_on(node, i) && !graph[node.arguments[i]].is_integer) return false;
  }
  return true;
}

bool has_factor(const Graph& graph, const Node& node) {
  using enum Kind;
  if (node.is_integer || node.kind <= positions || node.kind == add || node.kind == subtract) return false;
  return !(keeps_values(node) || node.kind == may_round || node.kind == round) ||
         std::ranges::any_of(node.arguments, [&](int argument) { return graph[argument].is_scaled; });
}

Format format_held(const Graph& graph, const Node& node) {
  using enum Kind;
  if (node.kind == constant) return node.number == 0 || std::isinf(node.number) ? Format::boolean : Format::f64;
  if (node.kind <= given || (node.kind >= may_round && node.kind <= reinterpret)) return node.format;
  if (!keeps_values(node)) return Format::f64;
  Format held = Format::boolean;
  for (std::size_t i = 0; i < node.arguments.size(); ++i) {
    const Format other = passes_on(node, i) ? graph[node.arguments[i]].holds : held;
    if (other != held && info(other).bytes > 1) held = info(held).bytes == 1 ? other : Format::f64;
  }
  return held;
}

}  // namespace

bool keeps_values(const Node& node) {
  using enum Kind;
  const std::array kinds{concatenate, gather, negate, abs, maximum, minimum, select, max, top_values};
  return is_view(node.kind) || std::ranges::count(kinds, node.kind) > 0 ||
         (node.kind == scatter && node.integers[1] == 0);
}

bool passes_on(const Node& node, std::size_t argument) {
  if (node.kind == Kind::gather) return argument == 0;
  return node.kind == Kind::scatter ? argument != 1 : node.kind != Kind::select || argument != 0;
}

std::string_view name(Kind kind) { return kind_names().at(static_cast<std::size_t>(kind)); }

std::optional<Kind> parse_kind(std::string_view text) {
  const auto found = std::ranges::find(kind_names(), text);
  return found == kind_names().end() ? std::nullopt : std::optional(static_cast<Kind>(found - kind_names().begin()));
}

int Graph::add(Node node) {
  if (size() == max_nodes) throw InputError(fmt::format("a graph has at most {} nodes", max_nodes));
  node.shape = Checker(*this, node).shape();
  node.is_integer = gives_integers(*this, node);
  node.is_scaled = has_factor(*this, node);
  node.holds = format_held(*this, node);
  nodes_.push_back(std::move(node));
  return size() - 1;
}

void Graph::expect(Expectation expectation) {
  if (expectation.node < 0 || expectation.node >= size())
    throw InputError(fmt::format("{} is expected of a node that the graph lacks", expectation.output));
  expectation.origin.resize(nodes_[expectation.node].shape.size());
  expectations_.push_back(std::move(expectation));
}

std::vector<bool> Graph::needed() const {
  std::vector<bool> result(nodes_.size());
  for (const Expectation& expectation : expectations_) result[expectation.node] = true;
  for (int node = size() - 1; node >= 0; --node) {
    for (const int argument : nodes_[node].arguments) result[argument] = result[argument] || result[node];
  }
  return result;
}

double Graph::work() const {
  const std::vector<bool> is_needed = needed();
  double total = 0;
  for (int id = 0; id < size(); ++id) {
    const Node& node = nodes_[id];
    const Index terms = node.kind == Kind::product ? nodes_[node.arguments[0]].shape.back() : 0;
    if (is_needed[id]) total += static_cast<double>(element_count(node.shape)) * static_cast<double>(1 + terms);
  }
  return total;
}

}  // namespace radiance
