#include "kernels.hpp"

namespace radiance::kernels {

void add_glue(std::vector<Kernel>& /*kernels*/) {}

}  // namespace radiance::kernels
