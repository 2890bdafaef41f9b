// A reference as data: what the outputs of one call should be, as a function of its operands.
#pragma once

#include <optional>

#include "radiance/core/settings.hpp"

namespace radiance {

/// What a node computes. Its `integers` are named in brackets. Arguments have the node's rank, unless it is a reshape,
/// and an axis of size 1 is broadcast.
enum class Kind : std::uint8_t {
  input,      ///< [shape] The operand `name`, as it was before the call.
  given,      ///< [shape] The kernel's own output `name`.
  constant,   ///< `number`, of rank 0.
  positions,  ///< [count] 0, 1, 2, ...

  reshape,      ///< [shape]
  permute,      ///< [axes]
  expand,       ///< [shape]
  slice,        ///< [axis, first, count, step]
  concatenate,  ///< [axis]
  gather,       ///< [axes] Of a source and an index for each of those axes. A negative index counts from the end.
  scatter,      ///< [axis, adds] Of a base, an index and values, as in torch. Sums are held in `format`.

  negate,
  abs,
  exp,
  log,
  sqrt,
  rsqrt,
  sin,
  cos,
  erf,
  sigmoid,
  softplus,
  floor,
  nearest,
  binade,  ///< The largest power of two up to `number` times its argument.
  is_nan,
  midpoint,     ///< Its argument without its error, for a shift that cancels.
  may_round,    ///< A kernel may round to `format` here. If `number` is not 0, it may instead lose that share.
  round,        ///< Every kernel rounds to `format` here.
  to_integer,   ///< Truncates, and wraps to `format`.
  reinterpret,  ///< Reads the bits that a value has in the format `name` as a `format`.

  add,
  subtract,
  multiply,
  divide,  ///< Of two integers, it rounds down.
  maximum,
  minimum,
  less,
  less_equal,
  equal,
  bit_and,
  select,  ///< Of a condition, and the values where it is 1 and where it is 0.

  sum,  ///< These work along the last axis. This and the next leave it a size of 1.
  max,
  running_sum,
  softmax,
  top_values,   ///< [count, is_sorted]
  top_indices,  ///< [count, is_sorted]
  selection,  ///< [count, is_sorted] Of scores and the kernel's indices: those, if they are a legal choice of the top.
  product,    ///< [sum] Of matrices in the last two axes. `sum` is a `Summation`, whose narrow format is `format`.
};

/// What a matrix product may keep in 16 bits.
enum class Summation : std::uint8_t { in_f32, narrow_partials, narrow_accumulator };

std::string_view name(Kind kind);
std::optional<Kind> parse_kind(std::string_view text);
/// Whether it only says where the elements of its one argument lie.
inline bool is_view(Kind kind) { return kind >= Kind::reshape && kind <= Kind::slice; }
inline bool is_elementwise(Kind kind) { return kind >= Kind::negate && kind <= Kind::select; }

struct Node {
  Kind kind;
  std::vector<int> arguments;  ///< Earlier nodes.
  Shape integers;
  Format format = Format::f32;
  double number = 0;
  std::string name;

  // Graph::add works these out.
  Shape shape;
  bool is_integer = false;     ///< Then arithmetic is exact.
  bool is_scaled = false;      ///< Whether a kernel may hold a multiple of it, and apply a factor later.
  Format holds = Format::f64;  ///< A format that has all its values, where a kernel has rounded wherever it may.
};

/// Whether each of its values is one of its arguments', or the negative of one, so that it rounds nothing.
bool keeps_values(const Node& node);
/// Whether that argument gives it values, rather than indices or a condition.
bool passes_on(const Node& node, std::size_t argument);

/// The part of an output that starts at `origin` holds a node's values, rounded to the output's format.
struct Expectation {
  std::string output;
  int node;
  Shape origin;
};

struct Dequantised;

class Graph {
 public:
  static constexpr int max_rank = 8;
  static constexpr int max_nodes = 1 << 18;

  /// Returns the node's number. Throws an InputError unless it fits its arguments, so every graph is well formed.
  int add(Node node);
  void expect(Expectation expectation);

  const Node& operator[](int node) const { return nodes_[node]; }
  int size() const { return static_cast<int>(nodes_.size()); }
  const std::vector<Expectation>& expectations() const { return expectations_; }
  /// For each node, whether some expectation needs it.
  std::vector<bool> needed() const;
  /// The elements of the needed nodes, and the terms of their products.
  double work() const;
  /// With the same inputs, to be filled with changed nodes.
  Graph without_nodes() const {
    Graph empty;
    std::tie(empty.is_traced, empty.constants, empty.dequantised) = std::tie(is_traced, constants, dequantised);
    return empty;
  }

  /// Whether it comes from a user's function, which says what to compute and leaves a kernel more freedom in how.
  bool is_traced = false;
  /// Inputs that are no operands, such as the weights that such a function closes over.
  std::map<std::string, Tensor, std::less<>> constants;
  /// Inputs that are quantised matrices, which are decoded as they are needed.
  std::map<std::string, std::shared_ptr<const Dequantised>, std::less<>> dequantised;

 private:
  std::vector<Node> nodes_;
  std::vector<Expectation> expectations_;
};

}  // namespace radiance
