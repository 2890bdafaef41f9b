// Each radius here is what the ball's own operation adds (elementwise.cpp, sums.cpp), plus this file's f32 errors.
#include "radiance/reference/enclosures.hpp"

#include <cstring>

#include "load.hpp"
#include "lookahead.hpp"
#include "loops.hpp"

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

// The ball shifts its argument by (6 + 2.5 |x|) u and adds 8 u; this shifts it by (8 + 1.25 |x|) u more, and adds and
// divides. While the whole shift t is below 2^-10, the slack covers the change of the slope s (1 - s) along it.
Enclosure sigmoid_of(Enclosure x) {
  const Floats size = magnitude(x.mid);
  const Floats power = exp_of_minus(size < 80 ? x.mid : with_sign(Floats{} + 80, x.mid));
  const Floats value = 1 / (1 + power);
  const Floats shift = x.radius * slack + (size * (3.75F * unit) + 14 * unit);
  const Floats radius = value * (power * value * shift + 10 * unit) * (slack * slack) + least;
  return {value, shift < 0x1p-10F ? radius : Floats{} + unknown};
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
        radius_(tile.radius != nullptr ? tile.radius : none_),
        radius_mask_(tile.radius != nullptr ? -1 : 0),
        pitch_(tile.rows == 1 ? 0 : tile.pitch),
        column_mask_(tile.columns == 1 ? 0 : -1) {}

  Enclosure operator()(Index row, Index column) const {
    const Index place = row * pitch_ + (column & column_mask_);
    return {load_lanes<float>(mid_ + place), load_lanes<float>(radius_ + (place & radius_mask_))};
  }

 private:
  alignas(vector_bytes) static constexpr float none_[lanes] = {};

  const float* mid_;
  const float* radius_;
  Index radius_mask_;
  Index pitch_;
  Index column_mask_;
};

template <class Cell>
Enclosures generate(Index rows, Index columns, Cell cell) {
  [[maybe_unused]] const FlushingSubnormals flushing;
  Enclosures result = allocate(rows, columns);
  Lookahead& lookahead = Lookahead::of_this_thread();
  const Index pitch = result.pitch;
  float* mid = result.mid;
  float* radius = result.radius;
  for (Index row = 0; row < rows; ++row, mid += pitch, radius += pitch) {
    lookahead.fetch(pitch / 24);
    for (Index column = 0; column < pitch; column += lanes) {
      const Enclosure value = cell(row, column);
      store_lanes(mid + column, value.mid);
      store_lanes(radius + column, value.radius);
    }
  }
  return result;
}

template <class Function>
Enclosures each(const Enclosures& values, Function function) {
  return generate(values.rows, values.columns,
                  [=, x = Reader(values)](Index row, Index column) { return function(x(row, column)); });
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
  Enclosures result = allocate(balls.rows, columns, balls.radius != nullptr ? 2 : 1);
  const auto fill = [&](float* array, auto cell) {
    for (Index row = 0; row < balls.rows; ++row) {
      float* __restrict const to = array + row * result.pitch;
      store_lanes(to + result.pitch - lanes, Floats{} + cell(row * columns));
      if (columns == 1) continue;
      for (Index i = 0; i < columns; ++i) to[i] = cell(row * columns + i);
    }
  };
  fill(result.mid, [mid = balls.mid](Index i) { return static_cast<float>(mid[i]); });
  if (balls.radius == nullptr) return result;
  fill(result.radius, [x = cells_of(balls)](Index i) {
    return static_cast<float>((x.radius[i] + u * std::abs(x.mid[i])) * slack + least);
  });
  return result;
}

Enclosures operator*(const Enclosures& left, const Enclosures& right) {
  return generate(
      broadcast(left.rows, right.rows), broadcast(left.columns, right.columns),
      [a = Reader(left), b = Reader(right)](Index row, Index column) { return times(a(row, column), b(row, column)); });
}

Enclosures sigmoid(const Enclosures& values) {
  return each(values, [](Enclosure x) { return sigmoid_of(x); });
}

Enclosures silu(const Enclosures& values) {
  return each(values, [](Enclosure x) { return times(x, sigmoid_of(x)); });
}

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
                    std::optional<Narrow> products) {
  const Index taps = weights.rows;
  const FloatRounder round(products.value_or(Narrow{Format::bf16}));
  const bool is_exact = window.radius == nullptr && weights.radius == nullptr && addend.radius == nullptr;
  const auto sum_terms = [&](auto term) {
    return generate(window.rows - taps + 1, window.columns,
                    [=, x = window.mid, w = weights.mid, start = addend.rows > 0 ? addend.mid : nullptr,
                     pitch = window.pitch, units = static_cast<float>(sum_error(taps + addend.rows) / u * 4 / 3),
                     largest = is_exact ? round.largest() : 0](Index row, Index column) {
                      Floats sum = start != nullptr ? load_lanes<float>(start + column) : Floats{};
                      Floats size = magnitude(sum);
                      for (Index place = column; place < taps * pitch; place += pitch) {
                        const Floats value =
                            term(load_lanes<float>(x + row * pitch + place) * load_lanes<float>(w + place));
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
void Doubts::add(const Tile& observed, const Enclosures& expected, Index first_row) {
  [[maybe_unused]] const FlushingSubnormals flushing;
  const Index pitch = expected.pitch;
  const Dense<float> values = Dense<float>::allocate(observed.rows, pitch);
  load_f32(observed, values);
  const Dense<char> flags = Dense<char>::zeros(observed.rows, round_up(pitch, 64));
  const float half_precision = std::ldexp(0.5F, -info(observed.format).mantissa_bits);
  const Reader reader(expected);
  Floats sums[2] = {};
  for (Index row = 0; row < observed.rows; ++row) {
    const float* const from = values[row];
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
      for (; doubtful != 0; doubtful &= doubtful - 1) places.push_back({first_row + row, first + std::countr_zero(doubtful)});
    }
  }
}

}  // namespace radiance
