// Each radius here is what the ball's own operation adds (elementwise.cpp, sums.cpp), plus this file's f32 errors.
#include "radiance/reference/enclosures.hpp"

#include <cstring>

#include "load.hpp"
#include "lookahead.hpp"
#include "loops.hpp"
#include "radiance/reference/block.hpp"

namespace radiance {
namespace {

using namespace numerics;
using Floats = Lanes<float>;
using Bits = Lanes<std::int32_t>;

constexpr Index lanes = width<float>;
constexpr float unknown = std::numeric_limits<float>::infinity();
constexpr float unit = 0x1p-24F;
// Covers the roundings in a radius itself, and all terms of second order.
constexpr float slack = 1 + 0x1p-8F;
// Covers whatever is flushed, here or in a kernel, and keeps radii clear of subnormals.
constexpr float least = 0x1p-60F;

struct Enclosure {
  Floats mid;
  Floats radius;
};

Floats binade(Floats values) { return std::bit_cast<Floats>(std::bit_cast<Bits>(values) & 0x7F800000); }

// `inherited`, and `units` u of `bound`. Far below f32's largest value, where a ball gives up, this overflows.
Floats radius_of(Floats inherited, float units, Floats bound) {
  return bound * 0x1p26F * (units * unit * slack * 0x1p-26F) + (inherited * slack + least);
}

// Midpoint-radius products are monotonic under inclusion (Rump, Fast and parallel interval arithmetic, 1999). The ball
// adds 2 u, and this product is off by u.
Enclosure times(Enclosure a, Enclosure b) {
  const Floats mid = a.mid * b.mid;
  const Floats inherited = a.radius * (magnitude(b.mid) + b.radius) + magnitude(a.mid) * b.radius;
  return {mid, radius_of(inherited, 3, magnitude(mid) + inherited)};
}

// e^-x for |x| <= 80, off by (8 + 1.25 |x|) u at most: 1.25 |x| u from the product with log2(e), 3 u from cutting
// Taylor's series on |f| <= 1/2, and under 5 u from Horner's rule.
Floats exp_of_minus(Floats x) {
  constexpr float shift = 0x1.8p23F;
  const Floats power = x * -1.44269504F;
  const Floats shifted = power + shift;
  const Floats f = power - (shifted - shift);
  Floats series = f * 1.54035304e-4F + 1.33335581e-3F;
  for (const float factor : {9.61812911e-3F, 5.55041087e-2F, 0.240226507F, 0.693147181F, 1.0F})
    series = series * f + factor;
  using Words = Lanes<std::uint32_t>;
  return std::bit_cast<Floats>(std::bit_cast<Words>(series) + (std::bit_cast<Words>(shifted) << 23));
}

Floats logistic(Floats x) { return 1 / (1 + exp_of_minus(x)); }

// The sigmoid's ball shifts its argument by (6 + 2.5 |x|) u and adds 8 u; `logistic` shifts it by (8 + 1.25 |x|) u
// more, and adds and divides. The slope of ln(sigmoid) is below one, so a shift moves it by no more than that share of
// itself. A product with x adds 3 u. The slack covers the higher orders while all this stays small.
template <class Value>
Value sigmoid_error(Value size) {
  return size * (3.75F * unit) + 27 * unit;
}
constexpr float small_error = 0x1p-10F;
constexpr float largest_exponent = 80;

template <bool TimesX>
Enclosure sigmoid_of(Enclosure x) {
  const Floats size = magnitude(x.mid);
  const Floats share = x.radius + sigmoid_error(size);
  const Floats checked = (size < largest_exponent ? share : Floats{} + 1) < small_error ? share : Floats{} + unknown;
  const Floats value = logistic(x.mid);
  if constexpr (!TimesX) return {value, magnitude(value) * (checked * slack) + least};
  return {x.mid * value, magnitude(value) * ((size * checked + x.radius) * slack) + least};
}

// To nearest, as Rounder does. What lies past the format's largest value is for the caller to rule out.
class FloatRounder {
 public:
  explicit FloatRounder(Narrow to)
      : lowest_binade_(static_cast<float>(smallest_normal(to.format))),
        shift_(std::ldexp(1.5F, 23 - info(to.format).mantissa_bits)),
        // Setting the last bit breaks a tie and changes nothing else.
        nudge_(to.rounding == Rounding::ties_away ? 1 : 0),
        largest_(info(to.format).bytes == 2 && to.rounding != Rounding::toward_zero
                     ? static_cast<float>(largest_finite(to.format))
                     : 0) {}

  Floats operator()(Floats values) const {
    const Floats shift = binade_within(values, lowest_binade_, unknown) * shift_;
    return (std::bit_cast<Floats>(std::bit_cast<Bits>(values) | nudge_) + shift) - shift;
  }
  /// Zero if this cannot round as asked.
  float largest() const { return largest_; }

 private:
  float lowest_binade_;
  float shift_;
  std::int32_t nudge_;
  float largest_;
};

Enclosures allocate(Index rows, Index columns, Index arrays = 2) {
  const Index pitch = round_up(columns, lanes);
  Dense<float> room = Dense<float>::allocate(arrays, rows * pitch);
  return {rows, columns, pitch, room[0], arrays > 1 ? room[1] : nullptr, std::move(room.storage)};
}

// Reads a tile as if its one row or one column were repeated.
class Reader {
 public:
  explicit Reader(const Enclosures& tile)
      : mid_(tile.mid),
        radius_(tile.radius),
        relative_(static_cast<float>(tile.relative) * slack),
        absolute_(static_cast<float>(tile.absolute) * slack),
        pitch_(tile.rows == 1 ? 0 : tile.pitch),
        column_mask_(tile.columns == 1 ? 0 : -1) {}

  Floats mid(Index row, Index column) const { return load_lanes<float>(mid_ + place(row, column)); }
  Enclosure operator()(Index row, Index column) const {
    const Floats value = mid(row, column);
    return {value, radius_ != nullptr ? load_lanes<float>(radius_ + place(row, column))
                                      : magnitude(value) * relative_ + absolute_};
  }

 private:
  Index place(Index row, Index column) const { return row * pitch_ + (column & column_mask_); }

  const float* mid_;
  const float* radius_;
  float relative_;
  float absolute_;
  Index pitch_;
  Index column_mask_;
};

// A cell is an Enclosure, or only its midpoints.
template <class Cell>
Enclosures generate(Index rows, Index columns, Cell cell) {
  constexpr bool has_radii = std::is_same_v<decltype(cell(0, 0)), Enclosure>;
  [[maybe_unused]] const FlushingSubnormals flushing;
  Enclosures result = allocate(rows, columns, has_radii ? 2 : 1);
  Lookahead& lookahead = Lookahead::of_this_thread();
  const Index pitch = result.pitch;
  float* const mid = result.mid;
  float* const radius = result.radius;
  for (Index row = 0; row < rows; ++row) {
    lookahead.fetch(pitch / 24);
    for (Index column = 0; column < pitch; column += lanes) {
      const auto value = cell(row, column);
      if constexpr (has_radii) {
        store_lanes(mid + row * pitch + column, value.mid);
        store_lanes(radius + row * pitch + column, value.radius);
      } else {
        store_lanes(mid + row * pitch + column, value);
      }
    }
  }
  return result;
}

template <class Function>
Enclosures each(const Enclosures& values, Function function) {
  return generate(values.rows, values.columns,
                  [=, x = Reader(values)](Index row, Index column) { return function(x(row, column)); });
}

// One error for a whole tile saves most of the work, where the values are far from overflow.
constexpr double largest_uniform = 0x1p100;

Enclosures with_errors(Enclosures values, double relative, double absolute, double largest) {
  values.relative = relative * slack;
  values.absolute = absolute * slack + least;
  values.largest = largest * (1 + values.relative) + values.absolute;
  return values;
}

template <bool TimesX>
Enclosures activate(const Enclosures& values) {
  if (!values.is_exact() || !(values.largest < largest_exponent))
    return each(values, [](Enclosure x) { return sigmoid_of<TimesX>(x); });
  const auto cell = [x = Reader(values)](Index row, Index column) {
    return TimesX ? x.mid(row, column) * logistic(x.mid(row, column)) : logistic(x.mid(row, column));
  };
  return with_errors(generate(values.rows, values.columns, cell), sigmoid_error(values.largest), 0,
                     TimesX ? values.largest : 1);
}

// The ball adds 2 u, and this sum is off by u.
template <int Sign>
Enclosures sum_of(const Enclosures& left, const Enclosures& right) {
  return generate(broadcast(left.rows, right.rows), broadcast(left.columns, right.columns),
                  [left = Reader(left), right = Reader(right)](Index row, Index column) {
                    const auto [a, b] = std::pair(left(row, column), right(row, column));
                    const Floats mid = Sign > 0 ? a.mid + b.mid : a.mid - b.mid;
                    const Floats inherited = a.radius + b.radius;
                    return Enclosure{mid, radius_of(inherited, 3, magnitude(mid) + inherited)};
                  });
}

// Tiles of 16-bit values that lie `stride` bytes apart. A kernel may flush a subnormal, so its ball reaches to zero.
Enclosures enclose_tiles(Tile tile, Index count, Index stride, bool flush_f16) {
  Enclosures result = allocate(count * tile.rows, tile.columns, 1);
  for (Index i = 0; i < count; ++i, tile.data += stride)
    load_f32(tile, {result.mid + i * tile.rows * result.pitch, tile.rows, result.pitch, result.pitch});
  // Magnitudes are ordered as their bits are, with NaNs last. Less one, zero wraps out of the way.
  std::uint32_t largest = 0;
  std::uint32_t lowest = ~0U;
  for (Index i = 0, size = result.rows * result.pitch; i < size; ++i) {
    const std::uint32_t bits = std::bit_cast<std::uint32_t>(result.mid[i]) & 0x7FFFFFFF;
    largest = std::max(largest, bits);
    lowest = std::min(lowest, bits - 1);
  }
  result.largest = std::bit_cast<float>(largest);
  const auto floor = static_cast<float>(smallest_normal(tile.format));
  const bool may_flush = (tile.format != Format::f16 || flush_f16) && lowest < std::bit_cast<std::uint32_t>(floor) - 1;
  return may_flush ? with_errors(result, 0, floor, result.largest) : result;
}

// A bit for each of 64 bytes that are all ones or zero. The product moves a bit of each of 8 bytes into its top byte.
std::uint64_t gather_flags(const char* flags) {
  std::uint64_t bits = 0;
  for (Index byte = 0; byte < 8; ++byte) {
    std::uint64_t eight = 0;
    std::memcpy(&eight, flags + 8 * byte, sizeof eight);
    bits |= (eight & 0x0101010101010101) * 0x0102040810204080 >> 56 << 8 * byte;
  }
  return bits;
}

}  // namespace

Enclosures enclose(const Balls& balls) {
  const Index columns = balls.columns;
  const Row x = cells_of(balls);
  // A column of factors, such as norms, has errors of much the same share.
  double relative = 0;
  if (balls.radius != nullptr) {
    for (Index i = 0; columns == 1 && i < balls.rows; ++i) {
      const double share = u + x.radius[i] / std::abs(x.mid[i]);
      relative = std::max(relative, std::abs(x.mid[i]) >= least && share < small_error ? share : 1);
    }
  }
  const bool is_uniform = balls.radius == nullptr || (columns == 1 && relative < 1);
  Enclosures result = allocate(balls.rows, columns, is_uniform ? 1 : 2);
  // Returns the largest magnitude. They are ordered as their bits are, with NaNs last.
  const auto fill = [&](float* array, auto cell) {
    std::int32_t largest = 0;
    for (Index row = 0; row < balls.rows; ++row) {
      float* __restrict const to = array + row * result.pitch;
      store_lanes(to + result.pitch - lanes, Floats{} + cell(row * columns));
      for (Index i = 0; i < columns; ++i) {
        to[i] = cell(row * columns + i);
        largest = std::max(largest, std::bit_cast<std::int32_t>(to[i]) & 0x7FFFFFFF);
      }
    }
    return std::bit_cast<float>(largest);
  };
  result.largest = fill(result.mid, [=](Index i) { return static_cast<float>(x.mid[i]); });
  if (is_uniform) return balls.radius == nullptr ? result : with_errors(result, relative, 0, result.largest);
  fill(result.radius,
       [=](Index i) { return static_cast<float>((x.radius[i] + u * std::abs(x.mid[i])) * slack + least); });
  return result;
}

Enclosures enclose(const Tile& tile) { return enclose_tiles(tile, 1, 0, false); }

Enclosures enclose(const Block& block, bool flush_f16) {
  const auto& [count, strides] = std::tie(block.box.count, block.strides);
  if (block.raw != nullptr && is_16_bit(block.format) && count[2] > 1) {
    const int down = count[1] > 1 ? 1 : 0;
    const Tile tile{block.format, block.raw, count[down], count[2], 2 * strides[down], 2 * strides[2]};
    // The rows that follow are due next.
    const Index reach = 2 * count[0] * strides[0];
    Tile next = tile;
    next.data += reach;
    next.rows = strides[0] == count[1] * strides[1] ? count[0] * count[1] : tile.rows;
    load_soon(next);
    return enclose_tiles(tile, down == 1 ? count[0] : 1, 2 * strides[0], flush_f16);
  }
  const Block values = dense(loaded(block, flush_f16));
  return enclose(Balls{.rows = count[0] * count[1], .columns = count[2], .mid = values.mid, .radius = values.radius});
}

Enclosures repeated(const Enclosures& values, Index rows, Index times) {
  Enclosures result = allocate(rows, values.columns, values.radius != nullptr ? 2 : 1);
  std::tie(result.relative, result.absolute, result.largest) =
      std::tie(values.relative, values.absolute, values.largest);
  for (const auto& [from, to] : {std::pair(values.mid, result.mid), {values.radius, result.radius}}) {
    for (Index row = 0; from != nullptr && row < rows; ++row)
      std::copy_n(from + row / times % values.rows * values.pitch, values.pitch, to + row * values.pitch);
  }
  return result;
}

Enclosures operator*(const Enclosures& left, const Enclosures& right) {
  const Index rows = broadcast(left.rows, right.rows);
  const Index columns = broadcast(left.columns, right.columns);
  const Reader a(left);
  const Reader b(right);
  if (left.radius != nullptr || right.radius != nullptr || !(left.largest * right.largest < largest_uniform))
    return generate(rows, columns, [=](Index row, Index column) { return times(a(row, column), b(row, column)); });
  return with_errors(
      generate(rows, columns, [=](Index row, Index column) { return a.mid(row, column) * b.mid(row, column); }),
      (1 + left.relative) * (1 + right.relative) * (1 + 3 * u) - 1,
      left.absolute * right.largest + right.absolute * left.largest, left.largest * right.largest);
}

Enclosures operator+(const Enclosures& left, const Enclosures& right) { return sum_of<1>(left, right); }
Enclosures operator-(const Enclosures& left, const Enclosures& right) { return sum_of<-1>(left, right); }

// Abramowitz and Stegun's 7.1.26. The ball allows a kernel 16 u for it, and with `exp_of_minus` this one needs 24 u.
// The ball's slope is at most 1.13 plus the radius.
Enclosures erf(const Enclosures& values) {
  return each(values, [](Enclosure x) {
    const Floats size = magnitude(x.mid) > 6 ? Floats{} + 6 : magnitude(x.mid);
    const Floats t = 1 / (1 + 0.3275911F * size);
    Floats series = t * 1.061405429F;
    for (const float factor : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
      series = (series + factor) * t;
    const Floats radius = radius_of(x.radius * (1.13F + x.radius), 40, Floats{} + 1);
    return Enclosure{with_sign(magnitude(1 - series * exp_of_minus(size * size)), x.mid),
                     size <= 6 ? radius : Floats{} + unknown};
  });
}

Enclosures losing(const Enclosures& values, double share) {
  return each(values, [units = static_cast<float>(share / unit)](Enclosure x) {
    return Enclosure{x.mid, radius_of(x.radius, units, magnitude(x.mid) + x.radius)};
  });
}

Enclosures sigmoid(const Enclosures& values) { return activate<false>(values); }
Enclosures silu(const Enclosures& values) { return activate<true>(values); }

// If both ends round alike, so do the ball's.
Enclosures narrow(const Enclosures& values, Narrow to) {
  return each(values, [round = FloatRounder(to)](Enclosure x) {
    const Floats reach = radius_of(x.radius, 1, magnitude(x.mid));
    const Floats low = round(x.mid - reach);
    const Floats doubt = low == round(x.mid + reach) ? Floats{} : Floats{} + unknown;
    return Enclosure{low, magnitude(low) < round.largest() ? doubt : Floats{} + unknown};
  });
}

// The ball's radius is sum_error(n) S, or 3 n u S, and this sum is off by n u S. Inexact factors are too rare to
// follow.
Enclosures convolve(const Enclosures& window, const Enclosures& weights, const Enclosures& addend,
                    std::optional<Narrow> products, Index unrounded) {
  const Index taps = weights.rows;
  const FloatRounder round(products.value_or(Narrow{Format::bf16}));
  const bool is_exact = window.is_exact() && weights.is_exact() && addend.is_exact();
  const auto sum_terms = [&](auto term) {
    return generate(window.rows - taps + 1, window.columns,
                    [=, x = window.mid, w = weights.mid, start = addend.rows > 0 ? addend.mid : nullptr,
                     pitch = window.pitch, units = static_cast<float>(sum_error(taps + addend.rows) / u * 4 / 3),
                     largest = is_exact ? round.largest() : 0](Index row, Index column) {
                      Floats sum = start != nullptr ? load_lanes<float>(start + column) : Floats{};
                      Floats size = magnitude(sum);
                      for (Index place = column; place < taps * pitch; place += pitch) {
                        const Floats product =
                            load_lanes<float>(x + row * pitch + place) * load_lanes<float>(w + place);
                        const Floats value = place < unrounded * pitch ? product : term(product);
                        sum += value;
                        size += magnitude(value);
                      }
                      return Enclosure{sum, size < largest ? radius_of(Floats{}, units, size) : Floats{} + unknown};
                    });
  };
  return products ? sum_terms(round) : sum_terms([](Floats product) { return product; });
}

// An output is the rounding of every value within half a ULP of it, taking the ULP on its side toward zero. If the
// enclosure lies strictly within that, the ball accepts this output alone, and it is the rounded midpoint. The
// difference of such near values is exact, and rounding cannot take a sum from above a power of two to below it.
void Doubts::add(const Enclosures& observed, Format format, const Enclosures& expected, Index first_row) {
  [[maybe_unused]] const FlushingSubnormals flushing;
  const Index pitch = expected.pitch;
  seen += observed.rows * observed.columns;
  const Dense<char> flags = Dense<char>::zeros(observed.rows, round_up(pitch, 64));
  const float half_precision = std::ldexp(0.5F, -info(format).mantissa_bits);
  const Reader reader(expected);
  Floats sums[2] = {};
  for (Index row = 0; row < observed.rows; ++row) {
    const float* const from = observed.mid + row * pitch;
    char* const to = flags[row];
    for (Index column = 0; column < pitch; column += lanes) {
      const Floats value = load_lanes<float>(from + column);
      const Enclosure x = reader(row, column);
      const Floats error = value - x.mid;
      // Squares of larger values could overflow, and the padding is zero. Neither is settled.
      const Floats power = binade(value * (0x1p78F * (1 - unit)));
      const Floats reach = power < unknown ? power * (half_precision * 0x1p-78F) : Floats{};
      const Bits is_settled = magnitude(error) + x.radius < reach;
      sums[0] = is_settled ? sums[0] + error * error : sums[0];
      sums[1] = is_settled ? sums[1] + x.mid * x.mid : sums[1];
      store_lanes(to + column, __builtin_convertvector(is_settled, Lanes<char, lanes>));
    }
  }
  sum_each(sums);
  error_squares += sums[0][0];
  reference_squares += sums[0][1];
  for (Index row = 0; row < observed.rows; ++row) {
    for (Index first = 0; first < observed.columns; first += 64) {
      std::uint64_t doubtful = ~gather_flags(flags[row] + first);
      if (observed.columns - first < 64) doubtful &= (std::uint64_t{1} << (observed.columns - first)) - 1;
      for (; doubtful != 0; doubtful &= doubtful - 1)
        places.push_back({first_row + row, first + std::countr_zero(doubtful)});
    }
  }
}

// An enclosure settles no zero.
Screen Doubts::settled() const {
  return {.telling = static_cast<double>(seen - std::ssize(places)),
          .error_squares = error_squares,
          .reference_squares = reference_squares};
}

std::optional<Screen> Doubts::resolved(const Balls& observed, const Balls& expected, Narrow to) const {
  Screen found = screen(observed, expected, to, true);
  return found.outside > 0 ? std::nullopt : std::optional(found += settled());
}

}  // namespace radiance
