// softmax(Q K) V in f32, a piece of the keys at a time. It carries what product.cpp and lines.cpp would, summed over
// each row, but only the terms that 16-bit roundings cause. The f32 terms that it leaves out cover its own error.
#include "radiance/reference/rough_attention.hpp"

#include <Eigen/Core>

#include "../load.hpp"
#include "runs.hpp"

namespace radiance {
namespace {

using namespace numerics;
using Matrix = Dense<float>;
using Floats = Lanes<float>;
using Vector = Eigen::Map<Eigen::ArrayXf>;

constexpr Index lanes = width<float>;
constexpr Index piece_keys = 192;
// With few queries, finding a piece takes longer than its products.
constexpr Index few_rows = 16;
constexpr Index long_piece_keys = 512;
constexpr Index band_rows = 48;
// product.cpp pools its sums over a whole tile, and this over one piece, so the two estimates differ a little.
constexpr double least_share = 0.8;
constexpr float hidden = -std::numeric_limits<float>::infinity();

// Rows of queries, keys or values, whose channels are padded with zeros to whole vectors.
class Rows {
 public:
  Rows(const RoughAttention::Factor& factor, const Box& box, int row_axis, int channel_axis)
      : values(Matrix::allocate(box.count[row_axis], round_up(box.count[channel_axis], lanes))) {
    if (values.columns > box.count[channel_axis]) std::fill_n(values.data, values.rows * values.columns, 0);
    factor(box, [&](const Block& piece) {
      const Span down{piece.box.begin[row_axis] - box.begin[row_axis], piece.box.count[row_axis]};
      const Span across{piece.box.begin[channel_axis] - box.begin[channel_axis], piece.box.count[channel_axis]};
      Block rows = piece;
      rows.box = {.rank = 2, .count = {down.count, across.count}};
      rows.strides = {piece.strides[row_axis], piece.strides[channel_axis]};
      take(rows, down, across);
    });
  }

  Matrix values;
  Matrix variances;  ///< Empty if the values are exact.

 private:
  void take(const Block& rows, Span down, Span across) {
    if (rows.raw != nullptr && is_16_bit(rows.format)) {
      return load_f32({rows.format, rows.raw, down.count, across.count, 2 * rows.strides[0], 2 * rows.strides[1]},
                      values.part(down, across));
    }
    const Block wide = dense(rows);
    const auto matrix = [&](double* data) { return Dense<double>{data, down.count, across.count, across.count}; };
    copy(matrix(wide.mid), values.part(down, across));
    if (wide.variance == nullptr) return;
    if (variances.data == nullptr) variances = Matrix::zeros(values.rows, values.columns);
    copy(matrix(wide.variance), variances.part(down, across));
  }
};

// Of a matrix's elements, or of their squares.
struct LineSums {
  LineSums(const Matrix& matrix, Index rows, Index columns, bool squares)
      : of_rows(Eigen::ArrayXf::Zero(round_up(rows, lanes))), of_columns(Eigen::ArrayXf::Zero(columns)) {
    for (Index first = 0; first < matrix.rows; first += lanes) {
      Floats sums[lanes] = {};
      const Index count = std::min(lanes, rows - first);
      for (Index i = 0; i < columns; i += lanes) {
        Floats down[2] = {load_lanes<float>(&of_columns[i])};
#pragma GCC unroll 16
        for (Index row = 0; row < lanes; ++row) {
          const Floats value = row < count ? load_lanes<float>(matrix[first + row] + i) : Floats{};
          const Floats term = squares ? value * value : value;
          sums[row] += term;
          down[row % 2] += term;
        }
        store_lanes(&of_columns[i], down[0] + down[1]);
      }
      sum_each(sums);
      store_lanes(&of_rows[first], sums[0]);
    }
  }

  Eigen::ArrayXf of_rows;
  Eigen::ArrayXf of_columns;
};

struct SummedRows : Rows {
  using Rows::Rows;

  LineSums squares{values, values.rows, values.columns, true};
  LineSums errors{variances, values.rows, values.columns, false};
};

// With e = exp(score - top), s the variance of a score and w the squared length of its value, the sums of these:
enum Sum : std::uint8_t { e, ee, eew, ees, eesw, eees, eeesw, sum_count };
constexpr int power_of[sum_count] = {1, 2, 2, 2, 2, 3, 3};

struct RowSums {
  Floats sums[sum_count] = {};
  float top = hidden;
};

class Pass {
 public:
  explicit Pass(const RoughAttention& attention)
      : attention_(attention),
        last_(attention.query_box.rank - 1),
        queries_(attention.queries, attention.query_box, last_ - 1, last_),
        rows_(queries_.values.rows),
        out_(Matrix::zeros(queries_.values.rows, round_up(attention.value_box.count[last_], lanes))),
        value_squares_(Eigen::ArrayXd::Zero(out_.columns)),
        value_errors_(value_squares_) {}

  void add(Span span) {
    const SummedRows keys(attention_.keys, attention_.key_box.with(last_, span), last_, last_ - 1);
    const SummedRows values(attention_.values, attention_.value_box.with(last_ - 1, span), last_ - 1, last_);
    const std::vector<RoughAttention::Mask> masks = attention_.masks(span);
    value_squares_ += values.squares.of_columns.cast<double>();
    value_errors_ += values.errors.of_columns.cast<double>();
    const Index padded = round_up(span.count, lanes);
    const bool has_few_rows = out_.rows <= few_rows;
    const Matrix columns = Matrix::allocate(has_few_rows ? 0 : keys.values.columns, padded);
    if (padded > span.count) std::fill_n(columns.data, columns.rows * padded, 0);
    if (!has_few_rows) transpose(keys.values, columns);
    const Eigen::ArrayXf channel_shares = keys.squares.of_columns / std::max(keys.squares.of_columns.sum(), 1e-30F);
    const Matrix room = Matrix::allocate(band_rows, padded);
    for (Index first = 0; first < out_.rows; first += band_rows) {
      const Span band{first, std::min(band_rows, out_.rows - first)};
      const Matrix scores = room.part({0, band.count}, {0, span.count});
      if (has_few_rows) multiply_rows(scores, queries_.values.part(band), keys.values, Write::replace);
      if (!has_few_rows)
        multiply(room.part({0, band.count}), queries_.values.part(band), columns, Transpose::neither, Write::replace);
      for (Index row = first; row < band.end(); ++row)
        weigh(row, {scores[row - first], scores[row - first] + span.count}, masks, keys, values, channel_shares);
      multiply(out_.part(band), scores, values.values, Transpose::neither, Write::add);
    }
  }

  // A weight p has the variance p^2 (s (1 - 2 p) + the sum of p^2 s), and its own rounding's. Its radius is at least p
  // times the root of s / 2 plus that rounding's square.
  bool finish(const Block& result) const {
    const Index channels = result.box.count[last_];
    const auto keys = static_cast<double>(attention_.key_box.count[last_]);
    const double all_squares = std::max(value_squares_.sum(), 1e-60);
    const Eigen::ArrayXd norms = value_squares_.sqrt();
    bool is_fit = std::isfinite(all_squares + value_errors_.sum());
    for (Index row = 0; row < out_.rows; ++row) {
      double sums[sum_count] = {};
      for (Index i = 0; i < sum_count * lanes; ++i) sums[i / lanes] += rows_[row].sums[i / lanes][i % lanes];
      const double share = 1 / sums[e];
      for (int i = 0; i < sum_count; ++i)
        sums[i] *= std::array{share, share * share, share * share * share}[power_of[i] - 1];
      const auto variance_of = [&](Sum weights, Sum errors, Sum cubes) {
        return larger(sums[errors] - 2 * sums[cubes] + sums[weights] * sums[ees], 0) +
               sums[weights] * attention_.weight_loss / 3;
      };
      const double weighted = variance_of(eew, eesw, eeesw) / all_squares;
      const double shared = variance_of(ee, ees, eees) / sums[ee];
      const double radius = std::sqrt(sums[ees] / 2 + sums[ee] * attention_.weight_loss);
      // A row whose every key is hidden by a large number has lost its scores.
      is_fit &= std::isfinite(sums[eesw] + radius) && std::abs(rows_[row].top) < 1e3;
      store(result, row * channels, channels,
            [=, out = out_[row], mean_square = sums[ee] / keys, norms = norms.data(),
             errors = value_errors_.data()](Index i) {
              const double mid = out[i] * share;
              return Value{
                  mid, radius * norms[i] + flushed,
                  least_share * (weighted * square(norms[i]) + mean_square * errors[i] + shared * square(mid))};
            });
    }
    return is_fit;
  }

 private:
  // Turns one row's scores into weights. There is room to pad them to whole vectors.
  void weigh(Index row, std::span<float> scores, const std::vector<RoughAttention::Mask>& masks, const SummedRows& keys,
             const SummedRows& values, const Eigen::ArrayXf& channel_shares) {
    const Index count = std::ssize(scores);
    const Index padded = round_up(count, lanes);
    const auto factor = static_cast<float>(attention_.factor);
    alignas(64) float variances[long_piece_keys];
    const float squares = queries_.squares.of_rows[row];
    const float error = queries_.errors.of_rows[row];
    const float per_key =
        error == 0 ? 0 : (Vector(queries_.variances[row], channel_shares.size()) * channel_shares).sum();
    const float per_key_error = squares / static_cast<float>(attention_.query_box.count[last_]);
    const auto per_score = static_cast<float>((error < squares ? error / squares : 0) + attention_.score_loss / 3);
    float* const __restrict s = scores.data();
    std::fill(s + count, s + padded, 0);
    for (Index i = 0; i < padded; ++i) {
      variances[i] =
          factor * factor *
          (per_key * keys.squares.of_rows[i] + per_key_error * keys.errors.of_rows[i] + per_score * s[i] * s[i]);
      s[i] *= factor;
    }
    if (const auto cap = static_cast<float>(attention_.cap); cap != 0) {
      Vector capped(s, padded);
      capped = 2 / (1 + (-capped).min(80).exp()) - 1;
      Vector(variances, padded) *= ((1 - capped.square()) * (cap / 2)).square();
      capped *= cap;
    }
    for (const RoughAttention::Mask& mask : masks) {
      const double* const from = mask.values.mid + mask.row_offsets[row];
      const bool shows = mask.use == RoughAttention::Use::shows;
      if (mask.use == RoughAttention::Use::adds) {
        for (Index i = 0; i < count; ++i) s[i] += static_cast<float>(from[i]);
      } else {
        for (Index i = 0; i < count; ++i) s[i] = (static_cast<float>(from[i]) != 0) == shows ? s[i] : hidden;
      }
    }
    std::fill(s + count, s + padded, hidden);
    RowSums& own = rows_[row];
    Vector weights(s, padded);
    raise_top(row, weights.maxCoeff());
    // Past the clamp, exp gives the smallest normal number.
    weights = (weights - own.top).max(-87).exp();
    RowSums local = own;
    for (Index i = 0; i < padded; i += lanes) {
      const Floats raw = load_lanes<float>(s + i);
      const Floats weight = raw > 0x1p-120F ? raw : Floats{};
      const Floats length = load_lanes<float>(&values.squares.of_rows[i]);
      const Floats squared = weight * weight;
      const Floats error_term = squared * load_lanes<float>(variances + i);
      const Floats terms[sum_count] = {weight,
                                       squared,
                                       squared * length,
                                       error_term,
                                       error_term * length,
                                       error_term * weight,
                                       error_term * weight * length};
#pragma GCC unroll 7
      for (int k = 0; k < sum_count; ++k) local.sums[k] += terms[k];
      store_lanes(s + i, weight);
    }
    own = local;
  }

  void raise_top(Index row, float top) {
    RowSums& own = rows_[row];
    // A finite top keeps hidden keys at a weight of zero.
    top = std::max(top, -1e30F);
    if (top <= own.top) return;
    const float factor = std::exp(std::exchange(own.top, top) - top);
    const std::array powers{factor, factor * factor, factor * factor * factor};
    for (int k = 0; k < sum_count; ++k) own.sums[k] *= powers[power_of[k] - 1];
    Vector(out_[row], out_.columns) *= factor;
  }

  const RoughAttention& attention_;
  int last_;
  SummedRows queries_;
  std::vector<RowSums> rows_;
  Matrix out_;
  Eigen::ArrayXd value_squares_;  // By channel.
  Eigen::ArrayXd value_errors_;
};

}  // namespace

bool RoughAttention::evaluate(const Block& result) const {
  [[maybe_unused]] const FlushingSubnormals flushing;
  const Index count = key_box.count[key_box.rank - 1];
  Pass pass(*this);
  const Index step = query_box.count[query_box.rank - 2] <= few_rows ? long_piece_keys : piece_keys;
  for (Index first = 0; first < count; first += step) pass.add({first, std::min(step, count - first)});
  return pass.finish(result);
}

}  // namespace radiance
