#include "kernels.hpp"

namespace radiance::kernels {

void add_gdn_conv_prep(std::vector<Kernel>& /*kernels*/) {}

}  // namespace radiance::kernels
