#include "quantized.hpp"

namespace radiance::kernels {
namespace {

void launch_quantize(const Launch& call) {
  launch_rows(call, call["x"], {"x"}, Copied{RowView(&call["x"])}, Quantized(call), Quantized::allows_vectors(call));
}

}  // namespace

void add_quantize(std::vector<Kernel>& kernels) {
  kernels.push_back(Quantized::kernel("quantize", launch_quantize, "plain"));
}

}  // namespace radiance::kernels
