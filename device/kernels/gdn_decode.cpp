#include "kernels.hpp"

namespace radiance::kernels {

void add_gdn_decode(std::vector<Kernel>& /*kernels*/) {}

}  // namespace radiance::kernels
