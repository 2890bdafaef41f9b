#include "kernels.hpp"
#include "radiance/device/elements.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

// 32 lanes share the inner axis of one output.
struct Gemm {
  static constexpr int threads = 32;

  View x, weight, bias, out;
  int inner;

  RADIANCE_DEVICE void operator()() const {
    const int feature = block_index().x;
    const int token = block_index().y;
    float sum = 0;
    for (int k = thread_index(); k < inner; k += threads) sum += x(token, k) * weight(feature, k);
    sum = lane_sum(sum);
    if (thread_index() == 0) out.store(bias ? sum + bias(feature) : sum, token, feature);
  }
};

void launch_gemm(const Launch& call) {
  const Shape& shape = call["out"].shape;
  launch(call.stream, {static_cast<int>(shape[1]), static_cast<int>(shape[0])},
         Gemm{View(call["x"]), View(call["weight"]), View(call.find("bias")), View(call["out"]),
              static_cast<int>(call["x"].shape[1])});
}

}  // namespace

void add_gemm(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "skinny_gemm", .op = "skinny_gemm", .launch = launch_gemm, .recipe = "plain"});
}

}  // namespace radiance::kernels
