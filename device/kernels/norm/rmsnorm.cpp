#include "rmsnorm.hpp"

#include "../quant/quantized.hpp"

namespace radiance::kernels {
namespace {

void launch_rmsnorm(const Launch& call) {
  launch_rows(call, call["x"], {"x", "residual", "weight", "out"}, Normalized(call, "x", "weight"),
              Stored{RowView(&call["out"])});
}

void launch_rmsnorm_quant(const Launch& call) {
  launch_rows(call, call["x"], {"x", "residual", "weight", "out"}, Normalized(call, "x", "weight"), Quantized(call),
              Quantized::allows_vectors(call));
}

}  // namespace

void add_rmsnorm(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "rmsnorm",
                     .op = "rmsnorm",
                     .launch = launch_rmsnorm,
                     .recipe = "narrow-residual",
                     .laws = unsplit_laws()});
  kernels.push_back(Quantized::kernel("rmsnorm_quant", launch_rmsnorm_quant, "narrow-residual"));
}

}  // namespace radiance::kernels
