// A GEMM in two launches that meet in scratch memory, bound once for each number of splits.
#include <radiance/plugin.hpp>

#include "gpu.hpp"

namespace {

using radiance::plugin::Buffer;
using radiance::plugin::Call;

constexpr int threads = 64;

struct Matrix {
  __half* data;
  int64_t row_stride, column_stride;

  explicit Matrix(const Buffer& buffer)
      : data(buffer.data<__half>()), row_stride(buffer.stride(0)), column_stride(buffer.stride(1)) {}
  __device__ __half& operator()(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

__global__ void multiply(Matrix x, Matrix weight, float* partials, int64_t columns, int64_t depth) {
  const int64_t row = blockIdx.y, column = blockIdx.x * threads + threadIdx.x;
  if (column >= columns) return;
  float sum = 0;
  for (int64_t k = blockIdx.z; k < depth; k += gridDim.z)
    sum += __half2float(x(row, k)) * __half2float(weight(column, k));
  partials[(row * columns + column) * gridDim.z + blockIdx.z] = sum;
}

__global__ void reduce(const float* partials, const __half* bias, int64_t bias_stride, Matrix out, int64_t columns,
                       int splits) {
  const int64_t row = blockIdx.y, column = blockIdx.x * threads + threadIdx.x;
  if (column >= columns) return;
  float sum = bias != nullptr ? __half2float(bias[column * bias_stride]) : 0;
  for (int split = 0; split < splits; ++split) sum += partials[(row * columns + column) * splits + split];
  out(row, column) = __float2half(sum);
}

void launch(const Call& call, int splits) {
  const Buffer x = call["x"], out = call["out"], bias = call.optional("bias");
  const int64_t columns = out.size(1);
  const dim3 grid((columns + threads - 1) / threads, out.size(0));
  multiply<<<dim3(grid.x, grid.y, splits), threads, 0, call.stream<Stream>()>>>(
      Matrix(x), Matrix(call["weight"]), call.scratch<float>(), columns, x.size(1));
  reduce<<<grid, threads, 0, call.stream<Stream>()>>>(call.scratch<float>(), bias.data<__half>(),
                                                      bias ? bias.stride(0) : 0, Matrix(out), columns, splits);
  check_launch();
}

}  // namespace

RADIANCE_PLUGIN(plugin) {
  for (const int splits : {2, 8}) {
    plugin.add("split_k_" + std::to_string(splits), "skinny_gemm", backend, [=](const Call& c) { launch(c, splits); })
        .scratch([=](const Call& c) { return c["out"].size(0) * c["out"].size(1) * splits * sizeof(float); })
        .serves("dtype=f16")
        .recipe("plain");
  }
}
