#include "second_look.hpp"

#include <fmt/format.h>

#include "../judge/cause.hpp"
#include "radiance/fixtures/plan.hpp"

namespace radiance {
namespace {

// In a larger case a wrong index meets so many values that some give it away.
constexpr double largest_doubtful = 1 << 21;
// The best of three.
constexpr int majority = 2;

bool is_open(const Verdict& verdict) {
  return contains(verdict.marks, mark::fits_coarse_bounds) && is_only_numeric(verdict);
}

}  // namespace

Attempt with_second_look(Attempts& attempts, Attempt first, bool are_values_open) {
  const bool is_broken = first.verdict.is_broken();
  if (!is_open(first.verdict) || (!is_broken && plan_case(first.tried).cost > largest_doubtful)) return first;
  Case other = are_values_open ? first.tried.with("values", "ordinary") : first.tried;
  for (int with = 0, against = 0; with < majority;) {
    other = other.with("seed", std::to_string(other.integer("seed") + 1));
    Attempt second = attempts.wait(other, attempts.submit(other));
    const bool is_proven = second.verdict.is_broken() && !is_open(second.verdict);
    const bool disagrees = is_open(second.verdict) && second.verdict.is_broken() != is_broken;
    ++(disagrees ? against : with);
    if (!is_proven && against < majority) continue;
    second.verdict.notes.push_back(
        fmt::format("this case has other values than the one drawn, which looked {} but left that open",
                    is_broken ? "wrong" : "coarse"));
    return second;
  }
  return first;
}

}  // namespace radiance
