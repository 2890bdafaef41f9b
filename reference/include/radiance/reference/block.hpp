// The values of a graph's node over a box of its elements, and the arithmetic on them.
#pragma once

#include "radiance/core/graph.hpp"
#include "radiance/reference/scaled_tile.hpp"

namespace radiance {

/// One number for each axis of a node.
using Place = std::array<Index, Graph::max_rank>;

struct Box {
  int rank = 0;
  Place begin{};
  Place count{};

  static Box whole(const Shape& shape);
  Index size() const {
    Index elements = 1;
    for (int axis = 0; axis < rank; ++axis) elements *= count[axis];
    return elements;
  }
  Span operator[](Index axis) const { return {begin[axis], count[axis]}; }
  Box with(Index axis, Span span) const {
    Box changed = *this;
    changed.begin[axis] = span.begin;
    changed.count[axis] = span.count;
    return changed;
  }
  bool operator==(const Box&) const = default;
};

/// Each element is a ball, as in `Balls`, and has an estimate of a right kernel's squared error too. That stays small
/// where the radius outgrows the signal. Where both are infinite, nothing is known. Copies share their storage.
struct Block {
  Box box;
  Place strides{};  ///< In elements.
  double* mid = nullptr;
  double* radius = nullptr;  ///< Null, as is `variance`, if every value is exact.
  double* variance = nullptr;
  /// If not null, there are no arrays yet: the values still lie in an operand, in `format`.
  const std::byte* raw = nullptr;
  Format format = Format::f64;
  std::shared_ptr<double> storage;

  /// Dense and uninitialised.
  static Block allocate(const Box& box, bool is_exact = false);
  static Block of(const Tensor& tensor);
  /// Throws an InputError if the box is too large to hold.
  static Index checked_size(const Box& box);

  /// `inner` lies within the box.
  Block part(const Box& inner) const;
  Block advanced(Index elements) const;
  bool is_dense() const;
};

/// The same values in arrays, and in arrays without gaps or repeats.
Block loaded(const Block& block, bool flush_f16 = false);
Block dense(const Block& block);
/// The boxes have the same size. `destination` has radii unless `source` is exact.
void copy(const Block& source, const Block& destination);

/// A node that `is_view`, over `box`. `argument` holds what that needs of a node of shape `from`.
Block view(const Node& node, const Shape& from, const Block& argument, const Box& box);
/// Whether that moves no element.
bool is_free_view(const Node& node, const Shape& from, const Block& argument);
/// What a reshape needs of its argument.
Box reshaped_from(const Shape& from, const Shape& to, const Box& box);

/// How a graph's nodes are evaluated.
struct Arithmetic {
  /// A right kernel's error is within so many deviations. Infinite if only radii count.
  double deviations;
  Rounding rounding;   ///< Of a node that every kernel rounds.
  bool sums_as_given;  ///< Whether a sum that no order rounds is exact, because no kernel scales its terms first.
};

/// A node other than a source, a view or a product, over `box`. Each argument holds what that needs of it.
Block apply(const Node& node, std::span<const Block> arguments, const Box& box, Arithmetic arithmetic);

/// A matrix product. Its factors come in pieces, and its result is read in pieces, so that each stays in cache.
class BlockProduct {
 public:
  enum class Side : std::uint8_t { left, right };

  /// With `is_rough` it works in f32, and its balls lie within the true ones.
  static std::unique_ptr<BlockProduct> start(const Node& node, const Box& left, const Box& right, bool is_rough);
  virtual ~BlockProduct() = default;

  /// All of the right factor comes first.
  virtual void add(Side side, const Block& piece) = 0;
  /// All of the right factor of a rough product of matrices, as the rows of weights that a kernel may round to
  /// `narrowed`. False if it has no rule for them.
  virtual bool add_weights(ScaledTile weights, std::optional<Format> narrowed) = 0;
  virtual void multiply(const Box& box) = 0;
  virtual Block read(const Box& part) const = 0;
};

/// A scatter whose values come in turns.
class BlockScatter {
 public:
  /// It works in `base`, which is dense and has radii. What goes to places outside that box is left out.
  static std::unique_ptr<BlockScatter> start(const Node& node, const Block& base);
  virtual ~BlockScatter() = default;

  virtual void write(const Block& indices, const Block& values, double deviations) = 0;
  virtual void finish() = 0;
};

/// One value for each element, as a right kernel might have it. Equal values err alike under one seed.
Block drawn_from(const Block& block, std::uint64_t seed);
/// Exact values as `node`, a may_round, would round them if they were `scale` times as large.
Block rounded_at_scale(const Block& block, const Node& node, double scale, Rounding rounding = Rounding::nearest_even);

/// How outputs differ from their balls, over those that are neither exact nor unknown.
struct Errors {
  double count = 0;
  double outside = 0;  ///< Beyond the plausible radius.
  double squares = 0;  ///< Of the errors that the output's own rounding leaves unexplained, in deviations.
  double along = 0;    ///< The gain is `along / size`. If errors are independent, its variance is at most `1 / size`.
  double size = 0;

  Errors& operator+=(const Errors& other);
};

/// `expected` is dense. Gives the errors of each run of `length` elements, and writes each element's plausible radius.
/// With `admits`, that is widened to hold the output.
std::vector<Errors> errors_of(const double* observed, const Block& expected, Index length, Narrow to, double deviations,
                              bool admits, double* plausible);

}  // namespace radiance
