#include "kernels.hpp"

namespace radiance::kernels {

void add_gdn_stages(std::vector<Kernel>& /*kernels*/) {}

}  // namespace radiance::kernels
