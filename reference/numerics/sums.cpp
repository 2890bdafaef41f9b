// Proven bounds on sums of a few hundred terms at most.
#include "radiance/reference/sums.hpp"

#include "loops.hpp"
#include "matrix.hpp"
#include "radiance/reference/leeway.hpp"

namespace radiance {
namespace {

using namespace numerics;

// Each term and each partial sum may be flushed.
double flush_error(Index terms) { return 2 * flushed * static_cast<double>(terms); }

// Adds term(i) to one row of sums, their inherited radii and their magnitudes.
template <bool HasRadius, class Term>
void accumulate(Index columns, double* sum, double* inherited, double* magnitude, Term term) {
#pragma GCC ivdep
  for (Index i = 0; i < columns; ++i) {
    const Ball value = term(i);
    sum[i] += value.mid;
    magnitude[i] += HasRadius ? value.bound() : std::abs(value.mid);
    if constexpr (HasRadius) inherited[i] += value.radius;
  }
}

// Each row's sum of term(midpoint, radius).
template <class Term>
void sum_rows(const Balls& balls, double* totals, Term term) {
  constexpr Index lanes = width<double>;
  const Index columns = balls.columns;
  for (Index row = 0; row < balls.rows; ++row) {
    const Row x = row_of(balls, row);
    const auto terms_at = [&](Index i) {
      return term(load_lanes<double>(x.mid + i), load_lanes<double>(x.radius + i));
    };
    Lanes<double> parts[4] = {};
    Index i = 0;
    for (; i + 4 * lanes <= columns; i += 4 * lanes) {
      for (Index part = 0; part < 4; ++part) parts[part] += terms_at(i + part * lanes);
    }
    for (; i + lanes <= columns; i += lanes) parts[0] += terms_at(i);
    Lanes<double> sum[1] = {(parts[0] + parts[1]) + (parts[2] + parts[3])};
    sum_each(sum);
    totals[row] = sum[0][0];
    for (; i < columns; ++i) totals[row] += term(x.mid[i], x.radius[i]);
  }
}

// Of midpoints that are not negative. Those are ordered as their bits are, and a NaN comes last.
double largest_of(const Balls& balls) {
  std::int64_t largest = 0;
  for (Index i = 0; i < balls.size(); ++i)
    largest = std::max(largest, std::bit_cast<std::int64_t>(std::abs(balls.mid[i])));
  return std::bit_cast<double>(largest);
}

// With |a| and |b| upper bounds, ra and rb radii, and e the summation error, the radius is
// (e |a| + ra) |b| + |a| rb. Where only one factor has radii that is a single product of matrices.
Balls bounded_product(const Balls& left, const Balls& right, Transpose which, const Balls* addend, Write write) {
  const Index terms = (which == Transpose::left ? left.rows : left.columns) + (addend != nullptr ? 1 : 0);
  const double error = sum_error(terms);
  Balls result = Balls::allocate(which == Transpose::left ? left.columns : left.rows,
                                 which == Transpose::right ? right.rows : right.columns);
  multiply(dense(result), dense(left), dense(right), which, write);
  const auto finish = [&](auto bound) {
    const double* const sums = result.mid;
    const auto cell = [=, floor = flush_error(terms)](Index i, Ball start) {
      const double radius = start.radius + error * (bound(i) + start.bound()) + floor;
      return Ball{sums[i] + start.mid, radius <= error * f32_max ? radius : infinity};
    };
    if (addend == nullptr) return store(result, 0, result.size(), [=](Index i) { return cell(i, {0, 0}); });
    for (Index row = 0; row < result.rows; ++row) {
      const Index offset = row * result.columns;
      store(result, offset, result.columns,
            [=, start = row_of(*addend, row)](Index i) { return cell(offset + i, start[i]); });
    }
  };
  const BoundProduct bounds({left, 1 / error}, {right, left.radius == nullptr ? 1 / error : 0}, which, write);
  if (left.radius != nullptr && right.radius != nullptr) {
    const BoundProduct more({left}, {radii(right)}, which, write);
    finish([=, first = bounds.cells(), second = more.cells()](Index i) { return first(i) + second(i) / error; });
  } else {
    finish(bounds.cells());
  }
  return loosened(result);
}

}  // namespace

// Matrix units align terms to the largest and truncate. The worst known, RDNA, loses 2.5 u per product, and truncating
// f32 additions lose 2 u. So each term costs 3 u, and 1 / (1 - x) covers their compounding.
double sum_error(Index terms) {
  const double first_order = 3 * u * static_cast<double>(terms);
  return first_order < 1 ? first_order / (1 - first_order) : infinity;
}

Balls convolve(const Balls& window, const Balls& weights, const Balls& addend, std::optional<Narrow> products,
               Index unrounded) {
  const Index columns = window.columns;
  const Index count = weights.rows + addend.rows;
  const Rounder round(products.value_or(Narrow{Format::f32}));
  const double grain =
      leeway().share > 0 ? 0 : std::min(addend.rows > 0 ? addend.grain : f32_max, window.grain * weights.grain);
  // With leeway, a term may lose a share as a product and again in every addition.
  const auto steps = static_cast<double>(std::min(count, Leeway::short_sum));
  const double error = sum_error(count) + leeway().after(steps);
  const double floor = flush_error(count) + 2 * steps * leeway().floor;

  Balls result = Balls::allocate(window.rows - weights.rows + 1, columns);
  const Balls magnitudes = Balls::allocate(1, columns, 1);
  for (Index row = 0; row < result.rows; ++row) {
    double* const sum = result.mid + row * columns;
    double* const inherited = result.radius + row * columns;
    double* const magnitude = magnitudes.mid;
    for (double* array : {sum, inherited, magnitude}) std::fill_n(array, columns, 0.0);
    if (addend.rows > 0)
      accumulate<true>(columns, sum, inherited, magnitude, [a = row_of(addend, 0)](Index i) { return a[i]; });
    for (Index tap = 0; tap < weights.rows; ++tap) {
      const Row a = row_of(window, row + tap);
      const Row b = row_of(weights, tap);
      const bool narrows = products && tap >= unrounded;
      if (window.radius != nullptr || weights.radius != nullptr) {
        accumulate<true>(columns, sum, inherited, magnitude, [=](Index i) {
          const Ball product = exact_product(a[i], b[i]);
          return narrows ? round(rounded_to_f32(product)) : product;
        });
      } else if (narrows) {
        accumulate<false>(columns, sum, inherited, magnitude,
                          [=](Index i) {  // A kernel has the product in f32 first, which rounds if a factor is f32.
                            return Ball{round(double{static_cast<float>(a.mid[i] * b.mid[i])}), 0};
                          });
      } else {
        accumulate<false>(columns, sum, inherited, magnitude, [=](Index i) { return Ball{a.mid[i] * b.mid[i], 0}; });
      }
    }
    store(result, row * columns, columns, [=](Index i) {
      const double radius = sums_exactly(magnitude[i], grain) ? 0 : inherited[i] + error * magnitude[i] + floor;
      return Ball{sum[i], unless_overflow(radius, magnitude[i])};
    });
  }
  return result;
}

Balls row_sums_of_squares(const Balls& balls) {
  Balls result = Balls::allocate(balls.rows, 1);
  sum_rows(balls, result.mid, [](auto mid, auto) { return mid * mid; });
  std::fill_n(result.radius, balls.rows, 0.0);
  if (balls.radius != nullptr)
    sum_rows(balls, result.radius, [](auto mid, auto radius) { return radius * (2 * magnitude(mid) + radius); });
  store(result, 0, balls.rows, [&, sums = cells_of(result), error = sum_error(balls.columns)](Index row) {
    const auto [sum, inherited] = sums[row];
    const double radius = inherited + error * (sum + inherited) + flush_error(balls.columns);
    return Ball{sum, unless_overflow(sums_exactly(sum, balls.grain * balls.grain) ? 0 : radius, sum + radius)};
  });
  // The terms have one sign, so what each loses the sum loses.
  const auto terms = static_cast<double>(balls.columns);
  return loosened(result, balls.columns <= Leeway::short_sum ? terms : 2, terms * leeway().floor);
}

// Prefix i is a sum of i + 1 terms in whatever tree the scan uses.
Balls running_sums(const Balls& balls) {
  const Index columns = balls.columns;
  Balls result = Balls::allocate(balls.rows, columns);
  const Balls totals = Balls::filled(3, columns, 0);
  double* const sum = totals.mid;
  double* const inherited = sum + columns;
  double* const magnitude = inherited + columns;
  for (Index row = 0; row < balls.rows; ++row) {
    accumulate<true>(columns, sum, inherited, magnitude, [x = row_of(balls, row)](Index i) { return x[i]; });
    store(result, row * columns, columns, [=, grain = balls.grain](Index i) {
      const double radius = inherited[i] + sum_error(row) * magnitude[i] + flush_error(row);
      return Ball{sum[i], unless_overflow(sums_exactly(magnitude[i], grain) ? 0 : radius, magnitude[i])};
    });
  }
  return loosened(result);
}

Balls row_norms(const Balls& balls, bool of_mid) {
  const Balls squares = Balls::filled(2, balls.rows, 0);
  double* const of_radii = squares.mid + balls.rows;
  if (of_mid) sum_rows(balls, squares.mid, [](auto mid, auto) { return mid * mid; });
  if (balls.radius != nullptr) sum_rows(balls, of_radii, [](auto, auto radius) { return radius * radius; });
  Balls result = Balls::allocate(balls.rows, 1, 1);
  for (Index row = 0; row < balls.rows; ++row)
    result.mid[row] = (std::sqrt(squares.mid[row]) + std::sqrt(of_radii[row])) * (1 + u);
  return result;
}

Balls matrix_product(const Balls& left, const Balls& right, Transpose which, const Balls* addend) {
  return bounded_product(left, right, which, addend, Write::replace);
}

Balls lower_products(const Balls& left, const Balls& right) {
  return bounded_product(left, right, Transpose::right, nullptr, Write::lower);
}

// Substitution leaves a residual: Y' L = I + R with |R| <= e |Y'| |L|, or L Y' = I + R with |R| <= e |L| |Y'|
// (Higham, Accuracy and Stability of Numerical Algorithms, section 14.2). Then Y' - Y is R Y or Y R, and either is at
// most B = e |Y| |L| |Y| to first order. Since |Y'| <= |Y| + B, the higher orders are a geometric series in a norm of
// e |Y| |L| or e |L| |Y|, which is added to every cell. Radii of A act as a further perturbation of L.
Balls unit_lower_inverse(const Balls& strictly_lower) {
  const Index size = strictly_lower.rows;
  const double error = sum_error(size);
  const Balls inverse = as_balls(invert_unit_lower(dense(strictly_lower)));
  Balls perturbation =
      lower_triangle(map(strictly_lower, [=](Ball a) { return Ball{0, error * a.bound() + a.radius}; }), -1);
  for (Index i = 0; i < size; ++i) perturbation.radius[i * size + i] = error;
  const Balls sizes = map(inverse, [](Ball y) { return Ball{0, std::abs(y.mid)}; });
  const Balls left = BoundProduct({sizes}, {perturbation}).balls();
  const Balls first_order = BoundProduct({left}, {sizes}).balls();

  // The larger of the row sums of `left`, and the column sums of the product the other way round.
  const Balls sums = Balls::allocate(2, size, 1);
  sum_rows(left, sums.mid, [](auto mid, auto) { return mid; });
  const Balls of_columns = Balls::filled(1, size, 0);
  for (Index row = 0; row < size; ++row) {
    for (Index i = 0; i <= row; ++i) of_columns.mid[i] += perturbation.radius[row * size + i];
  }
  std::copy_n(BoundProduct({of_columns}, {sizes}).balls().mid, size, sums.mid + size);
  const double feedback = largest_of(sums);
  const double largest = largest_of(first_order);
  const double second_order = feedback < 0.5 ? largest * feedback / (1 - feedback) : infinity;
  Balls result = zip(inverse, first_order,
                     [=](Ball y, Ball bound) { return Ball{y.mid, bound.mid + second_order + flush_error(size)}; });
  for (Index i = 0; i < size; ++i) std::fill_n(result.radius + i * size + i, size - i, 0.0);
  return loosened(result);
}

}  // namespace radiance
