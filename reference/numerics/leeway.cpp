#include "radiance/reference/leeway.hpp"

#include "loops.hpp"

namespace radiance {

using namespace numerics;

// (1 + s)^n <= e^(n s)
double Leeway::after(double steps) const { return std::expm1(steps * share); }

Leeway& leeway() {
  thread_local Leeway own;
  return own;
}

Balls loosened(Balls balls, double steps, double absolute) {
  if (leeway().share == 0 && absolute == 0) return balls;
  store(balls, 0, balls.size(),
        [x = cells_of(balls), share = leeway().after(steps), floor = absolute + steps * leeway().floor](Index i) {
          const double bound = x[i].bound();
          return Ball{x.mid[i], bound > 0 && bound < infinity ? x.radius[i] + share * bound + floor : x.radius[i]};
        });
  return balls;
}

}  // namespace radiance
