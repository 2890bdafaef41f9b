#include "kernels.hpp"

namespace radiance::kernels {

void add_gdn_prefill(std::vector<Kernel>& /*kernels*/) {}

}  // namespace radiance::kernels
