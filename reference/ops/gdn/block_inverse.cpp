#include "block_inverse.hpp"

#include <algorithm>
#include <map>

#include "radiance/reference/frame.hpp"

namespace radiance::ops {
namespace {

constexpr Index size = 16;

Balls zeros(Index rows) { return widened(Balls::filled(rows, rows, 0), Balls::filled(1, 1, 0)); }
Balls times(const Balls& left, const Balls& right) { return matrix_product(left, right, Transpose::neither); }
Balls error_of(const Balls& balls) { return balls - balls.midpoints(); }

// The exact inverse of some blocks, and a kernel's error in it: balls around zero.
struct Inverse {
  Balls exact;
  Balls error;
};

// The corner of a merged inverse is -L A U. A kernel has L + dL and U + dU, and narrows A U or L A by a share r. To
// first order its error is dL (A U) + (L A) dU, and r |L| |A U| or r |L A| |U|. Those products are formed first, since
// they cancel where keys are alike. The rest is under (|dL| + r |L|) |A| (|dU| + r |U|), and two f32 sums.
Balls corner_error(const Inverse& lower, const Balls& mixing, const Inverse& upper, Loss loss) {
  const auto as_factor = [&](const Inverse& x) { return widened(x.error, loss.of(widened(x.exact, x.error))); };
  const auto [left, right] = std::pair(as_factor(lower), as_factor(upper));
  const auto [la, au] = std::pair(times(lower.exact, mixing), times(mixing, upper.exact));
  const Balls inherited = widened(times(left, au), times(la, right));
  const Balls narrowed = widened(times(lower.exact, loss.of(au)), times(loss.of(la), upper.exact));
  const Balls rest = times(times(widened(left, loss.of(lower.exact)), mixing), widened(right, loss.of(upper.exact)));
  const Balls summed = Loss{2 * sum_error(mixing.rows + mixing.columns)}.of(widened(lower.exact, left));
  return widened(widened(inherited, narrowed),
                 widened(rest, times(times(summed, mixing), widened(upper.exact, right))));
}

}  // namespace

// Substitution on diagonal blocks of 16, then Y[i][j] = -Y[i][i] * (sum over j <= m < i of A[i][m] Y[m][j]).
Balls blocked_inverse(const Balls& mixing) {
  Balls inverse = zeros(mixing.rows);
  for (Index i = 0; i * size < mixing.rows; ++i) {
    const Span rows = piece(i, size, mixing.rows);
    const Span before{0, rows.begin};
    const Balls diagonal = unit_lower_inverse(block(mixing, rows, rows));
    paste(diagonal, inverse, rows.begin, rows.begin);
    if (i == 0) continue;
    const Balls sums = times(block(mixing, rows, before), block(inverse, before, before));
    paste(-times(diagonal, sums), inverse, rows.begin, 0);
  }
  return inverse;
}

Balls Loss::of(const Balls& values) const {
  return widened(widened(Balls::filled(1, 1, 0), values * Balls::scalar(share)), Balls::filled(1, 1, floor));
}

// Each block of A is used once, so a kernel inverts one matrix, however it narrowed that. The errors of its merges
// come on top. Each run of blocks gets the largest that any place of its last merge gives.
Balls merged_inverse(const Balls& mixing, const Balls& as_factor, Loss loss) {
  const Index blocks = ceil_div(mixing.rows, size);
  const auto rows_of = [&](Index first, Index end) {
    return Span{first * size, std::min(end * size, mixing.rows) - first * size};
  };
  const Balls used = zeros(mixing.rows);
  paste(as_factor, used, 0, 0);
  for (Index i = 0; i < blocks; ++i)
    paste(block(mixing, rows_of(i, i + 1), rows_of(i, i + 1)), used, i * size, i * size);
  const Balls exact = unit_lower_inverse(used);
  std::map<std::pair<Index, Index>, Balls> errors;
  const auto inverse_of = [&](Index first, Index end) {
    return Inverse{block(exact, rows_of(first, end), rows_of(first, end)), errors.at({first, end})};
  };
  for (Index end = 1; end <= blocks; ++end) {
    const Span last = rows_of(end - 1, end);
    errors[{end - 1, end}] = lower_triangle(error_of(unit_lower_inverse(block(used, last, last))), -1);
    for (Index first = end - 2; first >= 0; --first) {
      Balls widest;
      for (Index middle = first + 1; middle < end; ++middle) {
        const auto [upper, lower] = std::pair(inverse_of(first, middle), inverse_of(middle, end));
        const Balls between = block(used, rows_of(middle, end), rows_of(first, middle));
        const Balls merged = zeros(between.rows + between.columns);
        paste(upper.error, merged, 0, 0);
        paste(lower.error, merged, between.columns, between.columns);
        paste(corner_error(lower, between, upper, loss), merged, between.columns, 0);
        for (Index i = 0; i < widest.size(); ++i) merged.radius[i] = std::max(merged.radius[i], widest.radius[i]);
        widest = merged;
      }
      errors[{first, end}] = widest;
    }
  }
  return widened(exact, errors.at({0, blocks}));
}

}  // namespace radiance::ops
