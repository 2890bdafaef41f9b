#include "radiance/reference/fills.hpp"

namespace radiance::fills {

void draw_normals(Random& random, double scale, std::span<double> row) {
  const Random start = random;
#pragma omp simd
  for (std::size_t i = 0; i < row.size(); ++i) row[i] = scale * start.after(i).normal();
  random = start.after(row.size());
}

}  // namespace radiance::fills
