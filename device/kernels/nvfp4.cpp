#include "kernels.hpp"

namespace radiance::kernels {

void add_nvfp4(std::vector<Kernel>& /*kernels*/) {}

}  // namespace radiance::kernels
