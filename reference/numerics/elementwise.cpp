// One f32 operation or device function per element of a tile.
#include "any_rounder.hpp"
#include "functions.hpp"
#include "loops.hpp"
#include "matrix.hpp"
#include "radiance/reference/leeway.hpp"

namespace radiance {
namespace {

using namespace numerics;

// e^(sign * mid)
Balls exponentials(const Balls& balls, double sign) {
  Balls result = Balls::allocate(balls.rows, balls.columns, 1);
  for (Index i = 0; i < balls.size(); ++i) result.mid[i] = exponent(sign * balls.mid[i]);
  exp_in_place({result.mid, result.mid + result.size()});
  return result;
}

template <class Function>
Balls map_with(const Balls& balls, const Balls& helper, Function function) {
  Balls result = Balls::allocate(balls.rows, balls.columns);
  store(result, 0, balls.size(),
        [=, x = cells_of(balls), values = helper.mid](Index i) { return function(x[i], values[i]); });
  return result;
}

// The part of a ball that is near `seen`. They miss each other only where that output has already failed, and then the
// kernel went on from its own value.
inline Ball within(Ball x, double seen, double below, double above) {
  const double low = larger(x.mid - x.radius, seen - below);
  const double high = smaller(x.mid + x.radius, seen + above);
  const bool meets = low <= high;
  return {meets ? (low + high) / 2 : seen, meets ? (high - low) / 2 + 0x1p-52 * std::abs(high) : smaller(below, above)};
}

}  // namespace

Balls operator+(const Balls& left, const Balls& right) {
  return loosened(
      zip(left, right, [](Ball a, Ball b) { return rounded_to_f32({a.mid + b.mid, a.radius + b.radius}); }));
}

Balls operator-(const Balls& left, const Balls& right) {
  return loosened(
      zip(left, right, [](Ball a, Ball b) { return rounded_to_f32({a.mid - b.mid, a.radius + b.radius}); }));
}

Balls operator*(const Balls& left, const Balls& right) {
  return loosened(zip(left, right, [](Ball a, Ball b) { return rounded_to_f32(exact_product(a, b)); }));
}

Balls operator-(const Balls& balls) {
  return map(balls, [](Ball x) { return Ball{-x.mid, x.radius}; });
}

Balls exp(const Balls& balls) {
  return loosened(map_with(balls, exponentials(balls, 1), [](Ball x, double value) { return exp_of(x, value); }));
}

// Rows are taken in whole vectors as far as the diagonal, which saves nearly half of the work.
Balls decayed_triangle(const Balls& square, const Balls& sums, Index diagonal, std::optional<Narrow> to) {
  const Index size = square.rows;
  const auto reach = [=](Index row) { return std::min(round_up(row + 1, width<double>), size); };
  const Row sum = cells_of(sums);
  const Balls powers = Balls::allocate(size, size, 1);
  double* end = powers.mid;
  for (Index row = 0; row < size; end += reach(row++)) {
    for (Index i = 0, count = reach(row); i < count; ++i) end[i] = exponent(sum.mid[row] - sum.mid[i]);
  }
  exp_in_place({powers.mid, end});

  Balls result = Balls::allocate(size, size);
  const double* power = powers.mid;
  for (Index row = 0; row < size; power += reach(row++)) {
    const auto decayed = [=, x = row_of(square, row), own = sum[row]](Index i) {
      const Ball difference = rounded_to_f32({own.mid - sum.mid[i], own.radius + sum.radius[i]});
      return rounded_to_f32(exact_product(x[i], exp_of(difference, power[i])));
    };
    store(result, row * size, reach(row), decayed);
    const Index kept = std::clamp<Index>(row + diagonal + 1, 0, size);
    for (double* array : {result.mid, result.radius})
      std::fill(array + row * size + kept, array + (row + 1) * size, 0.0);
  }
  result = loosened(result, 2);
  if (!to) return result;
  const Rounder round(*to);
  for (Index row = 0; row < size; ++row)
    store(result, row * size, reach(row), [=, x = row_of(result, row)](Index i) { return round(x[i]); });
  result.subnormal_floor = smallest_normal(to->format);
  return result;
}

Balls sigmoid(const Balls& balls) {
  return loosened(map_with(balls, exponentials(balls, -1), [](Ball x, double value) { return sigmoid_of(x, value); }),
                  Leeway::sigmoid_steps, leeway().sigmoid);
}

// x / (1 + e^-x) rounds once less than x * sigmoid(x), so this covers both.
Balls silu(const Balls& balls) {
  if (leeway().sigmoid > 0) return balls * sigmoid(balls);
  return map_with(balls, exponentials(balls, -1), [](Ball x, double value) {
    const Ball exact = exact_product(x, sigmoid_of(x, value));
    return Ball{exact.mid, unless_overflow(exact.radius + 2 * u * exact.bound() + flushed, x.bound())};
  });
}

Balls softplus(const Balls& balls) {
  const Balls powers = exponentials(balls, 1);
  const Balls logarithms = Balls::allocate(balls.rows, balls.columns, 1);
  for (Index i = 0; i < balls.size(); ++i) logarithms.mid[i] = 1 + powers.mid[i];
  log_in_place({logarithms.mid, logarithms.mid + logarithms.size()});
  // Rounding 1 + e^x moves the logarithm by the whole share.
  return loosened(map_with(balls, logarithms, [](Ball x, double logarithm) { return softplus_of(x, logarithm); }),
                  Leeway::softplus_steps, leeway().share);
}

Balls rsqrt(const Balls& balls) {
  return loosened(map(balls, [](Ball x) { return rsqrt_of(x); }), Leeway::rsqrt_steps);
}

Balls narrow(const Balls& balls, Narrow to) {
  Balls result = overflows_to_infinity(to) ? map(balls, Rounder(to)) : map(balls, AnyRounder(to));
  // What is narrowed next meets a matrix unit, which aligns a subnormal as if it were the smallest normal value.
  if (is_float(to.format)) result.subnormal_floor = smallest_normal(to.format);
  return result;
}

Balls truncate_to_tf32(const Balls& balls) { return map(balls, Rounder(10, flushed, f32_max, Rounding::toward_zero)); }

Balls given_rounding(const Balls& balls, const Balls& observed, Narrow to) {
  if (overflows_to_infinity(to)) {
    return zip(balls, observed, [round = Rounder(to)](Ball x, Ball seen) {
      const double reach = round.reach() * round.ulp(seen.mid) + flushed;
      return within(x, seen.mid, reach, reach);
    });
  }
  // An end of the range stands for everything past it too.
  return zip(balls, observed, [to, round = AnyRounder(to)](Ball x, Ball seen) {
    const double reach = (to.rounding == Rounding::toward_zero ? 1 : 0.5) * ulp(to.format, seen.mid) + flushed;
    const auto toward = [&](double end) { return seen.mid == round(end) ? infinity : reach; };
    return within(x, seen.mid, toward(-infinity), toward(infinity));
  });
}

Balls widened(const Balls& balls, const Balls& extra) {
  return zip(balls, extra, [](Ball x, Ball more) { return Ball{x.mid, x.radius + more.bound()}; });
}

}  // namespace radiance
