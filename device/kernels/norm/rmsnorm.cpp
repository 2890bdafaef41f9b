#include "rmsnorm.hpp"

#include "../quant/quantized.hpp"

namespace radiance::kernels {
namespace {

void launch_rmsnorm(const Launch& call) {
  launch_rows(call, call["x"], {"x", "residual", "weight", "out"}, Normalized(call), Stored{RowView(&call["out"])});
}

void launch_rmsnorm_quant(const Launch& call) {
  launch_quantized(call, call["x"], {"x", "residual", "weight", "out"}, Normalized(call));
}

}  // namespace

void add_rmsnorm(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "rmsnorm",
                     .op = "rmsnorm",
                     .launch = launch_rmsnorm,
                     .recipe = "narrow-residual",
                     .serves = {{"heads", {"1", "1", "1", "3"}}},
                     .laws = unsplit_laws()});
  kernels.push_back(quantizing_kernel("rmsnorm_quant", launch_rmsnorm_quant, "narrow-residual"));
}

}  // namespace radiance::kernels
