// A GPU kernel and its binding, for CUDA or HIP.
#include <radiance/plugin.hpp>

#include "gpu.hpp"

constexpr int threads = 128;

__global__ void l2norm(const __half* x, __half* out, int64_t channels, int64_t x_pitch, int64_t out_pitch, float eps) {
  __shared__ float sums[threads];
  x += blockIdx.x * x_pitch;
  out += blockIdx.x * out_pitch;
  float squares = 0;
  for (int64_t i = threadIdx.x; i < channels; i += threads) squares += __half2float(x[i]) * __half2float(x[i]);
  sums[threadIdx.x] = squares;
  __syncthreads();
  for (unsigned half = threads / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    __syncthreads();
  }
  const float scale = rsqrtf(sums[0] + eps);
  for (int64_t i = threadIdx.x; i < channels; i += threads) out[i] = __float2half(__half2float(x[i]) * scale);
}

static void launch(const radiance::plugin::Call& call) {
  const auto x = call["x"], out = call["out"];
  radiance::plugin::require(x.stride(1) == 1 && out.stride(1) == 1, "contiguous rows only");
  l2norm<<<x.size(0), threads, 0, call.stream<Stream>()>>>(x.data<__half>(), out.data<__half>(), x.size(1), x.stride(0),
                                                           out.stride(0), call.real("eps"));
  check_launch();
}

RADIANCE_PLUGIN(plugin) { plugin.add("my_l2norm", "l2norm", backend, launch).serves("dtype=f16"); }
