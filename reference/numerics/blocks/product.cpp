// Matrix products of any shape. Eigen multiplies the midpoints. The errors need no second product, since a few sums
// over each row of the left factor and each column of the right one bound them.
#include <Eigen/Core>

#include "../load.hpp"
#include "radiance/reference/sums.hpp"
#include "rules.hpp"
#include "streamed.hpp"

namespace radiance::numerics {
namespace {

// Its matrices lie one after another. Within each, the inner axis comes last unless the factor came the other way.
template <class T>
struct Factor {
  Box box;
  int inner;
  int outer;
  Place strides{};
  Place line_strides{};
  Dense<T> values;
  std::vector<LineSums> lines;

  Factor(const Box& box, int inner, int outer)
      : box(box), inner(inner), outer(outer), lines(box.with(inner, {0, 1}).size()) {
    Index matrices = 1;
    for (int axis = box.rank - 3; axis >= 0; matrices *= box.count[axis--]) {
      line_strides[axis] = box.count[axis] > 1 ? matrices * box.count[outer] : 0;
      strides[axis] = line_strides[axis] * box.count[inner];
    }
    line_strides[outer] = 1;
  }

  void allocate(bool is_inner_last) {
    values = Dense<T>::allocate(1, Block::checked_size(box));
    strides[inner] = is_inner_last ? 1 : box.count[outer];
    strides[outer] = is_inner_last ? box.count[inner] : 1;
  }
};

Index offset_in(const Box& box, const Place& strides, const Box& part) {
  Index offset = 0;
  for (int axis = 0; axis < box.rank; ++axis) offset += (part.begin[axis] - box.begin[axis]) * strides[axis];
  return offset;
}

template <class T>
class Product final : public BlockProduct {
 public:
  Product(const Node& node, const Box& left, const Box& right)
      : node_(node), left_(left, left.rank - 1, left.rank - 2), right_(right, right.rank - 2, right.rank - 1) {}

  void add(Side side, const Block& piece) override {
    const FlushingSubnormals flushing;
    Factor<T>& factor = side == Side::left ? left_ : right_;
    if (piece.raw != nullptr && piece.format == Format::f16) floor_ = smallest_normal(Format::f16);
    if (side == Side::right && can_stream(piece)) {
      streamed_.emplace(ScaledTile{{piece.format, piece.raw, piece.box.count[factor.outer],
                                    piece.box.count[factor.inner], 2 * piece.strides[factor.outer], 2}});
      streamed_storage_ = piece.storage;
      return;
    }
    if (factor.values.data == nullptr)
      factor.allocate(side == Side::left || piece.box.count[factor.outer] == 1 || piece.strides[factor.inner] == 1);
    const bool is_direct = std::is_same_v<T, float> && is_16_bit(piece.format);
    if (piece.raw != nullptr && !is_direct && piece.box.size() > 1 << 13) {
      const auto axis =
          std::ranges::find_if(piece.box.count, [](Index count) { return count > 1; }) - piece.box.count.begin();
      const Span span = piece.box[axis];
      add(side, piece.part(piece.box.with(axis, {span.begin, span.count / 2})));
      return add(side, piece.part(piece.box.with(axis, {span.begin + span.count / 2, span.count - span.count / 2})));
    }
    take(factor, is_direct ? piece : loaded(piece), side == Side::left);
  }

  bool add_weights(ScaledTile weights, std::optional<Format> narrowed) override {
    is_exact_ = false;
    return std::is_same_v<T, float> && streamed_.emplace(std::move(weights), narrowed).is_fit();
  }

  void multiply(const Box& box) override {
    using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
    const FlushingSubnormals flushing;
    const int last = box.rank - 1;
    const auto [rows, columns, terms] = std::tuple(box.count[last - 1], box.count[last], left_.box.count[last]);
    box_ = box;
    for (Index axis = last, stride = 1; axis >= 0; stride *= box.count[axis--]) strides_[axis] = stride;
    sums_ = terms > 0 ? Dense<T>::allocate(1, Block::checked_size(box)) : Dense<T>::zeros(1, box.size());
    if (streamed_) {
      right_.lines = streamed_->multiply({sums_.data, rows, columns, columns}, {left_.values.data, rows, terms, terms});
    } else {
      Walk walk(box.with(last, {0, 1}).with(last - 1, {0, 1}), std::array{strides_, left_.strides, right_.strides});
      do {
        for (Index i = 0; i < walk.length() && terms > 0; ++i) {
          Eigen::Map<Matrix> result(sums_.data + walk.offset(0) + i * walk.step(0), rows, columns);
          const Eigen::Map<const Matrix> left(left_.values.data + walk.offset(1) + i * walk.step(1), rows, terms);
          const T* const right = right_.values.data + walk.offset(2) + i * walk.step(2);
          if (right_.strides[right_.inner] == 1) {
            result.noalias() = left * Eigen::Map<const Matrix>(right, columns, terms).transpose();
          } else {
            result.noalias() = left * Eigen::Map<const Matrix>(right, terms, columns);
          }
        }
      } while (walk.next());
      sum_squares(right_);
    }
    sum_squares(left_);
    left_.values = right_.values = {};
    bound();
  }

  Block read(const Box& part) const override {
    const Block result = Block::allocate(part, node_.is_integer && is_exact_);
    const int last = part.rank - 1;
    const Index count = part.count[last];
    const std::array strides{strides_, left_.line_strides, right_.line_strides};
    Walk walk(part.with(last, {0, 1}), strides);
    const auto first = [&](int array) { return offset_in(box_, strides[array], part); };
    const std::array firsts{first(0), first(1), first(2)};
    Index done = 0;
    do {
      for (Index i = 0; i < walk.length(); ++i, done += count) {
        const auto at = [&](int array) { return firsts[array] + walk.offset(array) + i * walk.step(array); };
        const T* const sums = sums_.data + at(0);
        if (result.radius == nullptr) {
          std::copy_n(sums, count, result.mid + done);
          continue;
        }
        const auto cell = [=, row = rows_[at(1)], norms = &column_norms_[at(2)], radii = &column_radii_[at(2)],
                           squares = &column_squares_[at(2)], variances = &column_variances_[at(2)]](Index j) {
          const double mid = sums[j];
          const double variance = row.variance * squares[j] + row.mean_square * variances[j] + row.shared * square(mid);
          return Value{mid,
                       unless_overflow(row.radius * norms[j] + row.norm * radii[j] + row.floor, row.largest * norms[j]),
                       std::abs(mid) < f32_max ? variance + square(row.floor) : infinity};
        };
        store(result, done, count, cell);
      }
    } while (walk.next());
    return result;
  }

 private:
  struct RowBound {
    double norm;
    double largest;
    double radius;
    double floor;
    double mean_square;
    double variance;
    double shared;
  };

  bool can_stream(const Block& piece) const {
    const Index terms = right_.box.count[right_.inner];
    const Index rows = left_.box.count[left_.outer];
    return piece.raw != nullptr && is_16_bit(piece.format) && piece.box == right_.box &&
           piece.strides[right_.inner] == 1 && terms >= 256 && terms % width<float> == 0 &&
           rows <= StreamedRows<T>::most_left_rows && left_.box.size() == rows * terms &&
           piece.box.size() == piece.box.count[right_.outer] * terms;
  }

  void take(Factor<T>& factor, const Block& piece, bool is_left) {
    // The walk follows the order in which the factor is stored.
    Place inner_strides{};
    inner_strides[factor.inner] = 1;
    std::array strides{piece.strides, factor.strides, factor.line_strides, inner_strides};
    const std::array firsts{Index{0}, offset_in(factor.box, strides[1], piece.box),
                            offset_in(factor.box, strides[2], piece.box), offset_in(factor.box, strides[3], piece.box)};
    Box box = piece.box;
    if (factor.strides[box.rank - 1] != 1) {
      for (Place& each : strides) std::swap(each[box.rank - 1], each[box.rank - 2]);
      std::swap(box.count[box.rank - 1], box.count[box.rank - 2]);
    }
    const double* const weights = is_left && piece.radius != nullptr ? right_weights() : nullptr;
    is_exact_ &= piece.radius == nullptr;
    Walk walk(box, strides);
    do {
      const auto at = [&](int array) { return firsts[array] + walk.offset(array); };
      const auto [count, from_step, to_step] = std::tuple(walk.length(), walk.step(0), walk.step(1));
      T* const to = factor.values.data + at(1);
      if constexpr (std::is_same_v<T, float>) {
        if (piece.raw != nullptr) {
          const bool is_row = to_step == 1;
          load_f32({piece.format, piece.raw + 2 * at(0), is_row ? 1 : count, is_row ? count : 1, 2 * from_step,
                    2 * from_step},
                   {to, is_row ? 1 : count, is_row ? count : 1, to_step});
          continue;
        }
      }
      const double* const mid = piece.mid + at(0);
      if (from_step == 1 && to_step == 1) {
        std::copy_n(mid, count, to);
      } else {
        for (Index i = 0; i < count; ++i) to[i * to_step] = static_cast<T>(mid[i * from_step]);
      }
      if (piece.radius == nullptr) continue;
      add_errors(run_of(piece, at(0), count), walk, &factor.lines[at(2)],
                 weights != nullptr ? weights + at(3) : nullptr);
    } while (walk.next());
  }

  static void add_errors(Run x, const Walk& walk, LineSums* lines, const double* weights) {
    const auto [count, step] = std::pair(walk.length(), walk.step(0));
    if (walk.step(2) != 0 || step != 1) {
      for (Index i = 0; i < count; ++i) {
        LineSums& line = lines[i * walk.step(2)];
        line.radius_squares += square(x.radius[i * step]);
        line.variance += x.variance[i * step];
        if (weights != nullptr) line.weighted_variance += x.variance[i * step] * weights[i * walk.step(3)];
      }
      return;
    }
    if (weights == nullptr) weights = zeros(count);
    const auto [radius_squares, variance, weighted] = sums_over<3>(count, [=]<class V>(Index i, V) {
      const ValueOf<V> term = x.at<V>(i);
      return std::array{square(term.radius), term.variance, term.variance * load_as<V>(weights + i)};
    });
    *lines = {0, lines->radius_squares + radius_squares, lines->variance + variance,
              lines->weighted_variance + weighted};
  }

  // Gives `visit` each stored row of the factor, with its matrix and its number there.
  static void for_each_row(const Factor<T>& factor, const std::function<void(const T*, Index, Index, Index)>& visit) {
    const bool is_inner_last = factor.strides[factor.inner] == 1;
    const Index length = factor.box.count[is_inner_last ? factor.inner : factor.outer];
    const Index rows = factor.box.count[is_inner_last ? factor.outer : factor.inner];
    for (Index row = 0; row * length < factor.box.size(); ++row)
      visit(factor.values.data + row * length, length, row / rows, row % rows);
  }

  // Sums the squares of each stored row into `of_row`, and those of each column into `of_columns`. Either may be null.
  static void add_squares(const T* values, Index count, double* of_row, double* of_columns) {
    const auto squared = [=]<class V>(Index i, V) { return std::array{square(load_as<V>(values + i))}; };
    if (of_row != nullptr) *of_row += sums_over<1>(count, squared)[0];
    for (Index i = 0; i < (of_columns != nullptr ? count : 0); ++i) of_columns[i] += square(values[i]);
  }

  static void sum_squares(Factor<T>& factor) {
    std::vector<double> squares(factor.lines.size());
    const bool is_inner_last = factor.strides[factor.inner] == 1;
    for_each_row(factor, [&](const T* values, Index count, Index matrix, Index row) {
      double* const lines = &squares[matrix * factor.box.count[factor.outer]];
      add_squares(values, count, is_inner_last ? lines + row : nullptr, is_inner_last ? nullptr : lines);
    });
    for (std::size_t i = 0; i < squares.size(); ++i) factor.lines[i].squares = squares[i];
  }

  // The share of the right factor's squares that lies in each of its rows.
  const double* right_weights() {
    if (!weights_.empty()) return weights_.data();
    weights_.resize(right_.box.count[right_.inner]);
    const bool is_inner_last = right_.strides[right_.inner] == 1;
    if (streamed_) {
      weights_ = streamed_->column_squares();
    } else {
      for_each_row(right_, [&](const T* values, Index count, Index, Index row) {
        add_squares(values, count, is_inner_last ? nullptr : &weights_[row], is_inner_last ? weights_.data() : nullptr);
      });
    }
    double total = 0;
    for (double& weight : weights_) total += weight = weight < infinity ? weight : 0;
    for (double& weight : weights_) weight = total > 0 ? weight / total : 0;
    return weights_.data();
  }

  // By Cauchy and Schwarz, the sum of magnitudes S is at most N = |a| |b|, and the factors' errors move the sum by
  // |ra| (|b| + |rb|) + |a| |rb| at most. A matrix unit aligns a subnormal as if it were the smallest normal value. In
  // f32 our own error is (n + 2) u N at most, which comes off the radius and so leaves a ball inside the true one.
  //
  // The variance is an estimate. It takes each square of the right factor as its row's weight times its column's sum,
  // lets a row's relative errors be the same throughout, and has the sum's own error as a plain sum does. 16-bit
  // partial sums, one for each 64 terms of 256 or more and up to 32, are added in place and are about N / sqrt(n) each
  // in the mean square.
  void bound() {
    const auto n = static_cast<double>(left_.box.count[left_.inner]);
    const double partials = n < 256 ? 0 : 1 + std::min(n / 64, 32.0);
    const double roundings = std::array{0.0, partials, n}.at(node_.integers[0]);
    const double roundoff = ulp(node_.format, 1) / 2;
    const double rough = std::is_same_v<T, float> ? (n + 2) * u : 0;
    const double own = node_.is_integer ? 0 : sum_error(static_cast<Index>(n)) + std::expm1(roundings * roundoff);
    const double narrow = roundings * square(roundoff) / 3;
    const double own_variance = node_.is_integer ? 0 : n * u * u / 4 + narrow / (2 * n);
    const double drift = node_.is_integer ? 0 : square(n * u / 6) + narrow / 3;
    const double raised = std::sqrt(n) * floor_;
    const double lost = std::sqrt(n) * flushed;
    for (const LineSums& line : left_.lines) {
      const double norm = std::sqrt(line.squares);
      const double radius = std::sqrt(line.radius_squares) + lost;
      const double largest = norm + radius + raised;
      rows_.push_back({.norm = norm + radius,
                       .largest = largest,
                       .radius = radius + larger(own - rough, 0) * largest,
                       .floor = 2 * n * flushed,
                       .mean_square = (line.squares + line.variance) / n,
                       .variance = line.weighted_variance + own_variance * square(norm + raised) + square(lost),
                       .shared = drift + (line.variance < line.squares ? line.variance / line.squares : 0)});
    }
    for (const LineSums& line : right_.lines) {
      const double radius = std::sqrt(line.radius_squares) + lost;
      column_norms_.push_back(std::sqrt(line.squares) + radius + raised);
      column_radii_.push_back(radius);
      column_squares_.push_back(square(std::sqrt(line.squares) + raised));
      column_variances_.push_back(line.variance + square(lost));
    }
  }

  const Node& node_;
  Factor<T> left_;
  Factor<T> right_;
  std::optional<StreamedRows<T>> streamed_;  ///< In place of the right factor's values.
  std::shared_ptr<double> streamed_storage_;
  bool is_exact_ = true;
  double floor_ = 0;
  std::vector<double> weights_;
  Box box_;
  Place strides_{};
  Dense<T> sums_;
  std::vector<RowBound> rows_;
  std::vector<double> column_norms_;
  std::vector<double> column_radii_;
  std::vector<double> column_squares_;
  std::vector<double> column_variances_;
};

}  // namespace
}  // namespace radiance::numerics

namespace radiance {

std::unique_ptr<BlockProduct> BlockProduct::start(const Node& node, const Box& left, const Box& right, bool is_rough) {
  // A short sum leaves no room for an error of our own.
  if (is_rough && !node.is_integer && left.count[left.rank - 1] >= 8)
    return std::make_unique<numerics::Product<float>>(node, left, right);
  return std::make_unique<numerics::Product<double>>(node, left, right);
}

}  // namespace radiance
