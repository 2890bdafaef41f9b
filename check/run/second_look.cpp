#include "second_look.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "../judge/cause.hpp"
#include "radiance/fixtures/plan.hpp"

namespace radiance {
namespace {

bool is_open(const Verdict& verdict) {
  return verdict.status == Status::coarse ||
         (contains(verdict.marks, mark::fits_coarse_bounds) && is_only_numeric(verdict));
}

Attempt in_place_of(const Attempt& first, Attempt second) {
  second.verdict.notes.push_back(
      fmt::format("this case has other values than the one drawn, which looked {} but left that open",
                  first.verdict.is_broken() ? "wrong" : "coarse"));
  return second;
}

}  // namespace

// A wrong index may fetch a single value, which is near enough to the right one in up to a third of all draws. Once a
// dozen cases have withstood ten draws the kernel is coarse, and nearly every further case would need them.
int SecondLook::looks_at(const Case& tried) const {
  const double affordable = (stayed_coarse_ < 12 ? 0x1p26 : 0x1p21) / plan_case(tried).cost;
  return static_cast<int>(std::clamp(affordable, 2.0, stayed_coarse_ < 12 ? 10.0 : 3.0));
}

Case SecondLook::with_ordinary_values(Case tried) const {
  if (!pinned_.contains("values")) tried = tried.with("values", "ordinary");
  for (const ChoiceSpec& choice : tried.op->choices) {
    if (choice.steers_values && !pinned_.contains(choice.name)) tried = tried.with(choice.name, choice.values.front());
  }
  return tried;
}

// Doubt goes against the kernel: two looks make a coarse case wrong, and one keeps a wrong case so.
Attempt SecondLook::operator()(Attempt first) {
  if (!is_open(first.verdict)) return first;
  const bool is_broken = first.verdict.is_broken();
  std::optional<Attempt> coarse;
  Case other = with_ordinary_values(first.tried);
  for (int left = looks_at(first.tried), broken = 0; left > 0; --left) {
    other = other.with("seed", std::to_string(other.integer("seed") + 1));
    Attempt second = attempts_.wait(other, attempts_.submit(other));
    if (!second.verdict.is_broken()) {
      if (is_open(second.verdict)) coarse = std::move(second);
    } else if (!is_open(second.verdict) || (!is_broken && ++broken == 2)) {
      return in_place_of(first, std::move(second));
    } else if (is_broken) {
      return first;
    }
  }
  if (is_broken && !coarse) return first;
  ++stayed_coarse_;
  return is_broken ? in_place_of(first, std::move(*coarse)) : first;
}

}  // namespace radiance
