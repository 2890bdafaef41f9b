// What the kernels around the delta rule share.
#pragma once

#include "batch.hpp"

namespace radiance::kernels {

/// The eps of an l2norm inside another op.
inline constexpr float fused_eps = 1e-6F;

struct Gate {
  float log_decay;
  float beta;
};

struct Gates {
  gpu::View a, b, log_rate, dt_bias;

  explicit Gates(const Launch& call) : a(call["a"]), b(call["b"]), log_rate(call["A_log"]), dt_bias(call["dt_bias"]) {}

  RADIANCE_DEVICE Gate operator()(int row, int head) const {
    const float x = a(row, head) + dt_bias(head);
    const float strength = b(row, head);
    const float rate = gpu::fast_exp(log_rate(head));
    const float softplus = x > 20 ? x : gpu::fast_log(1 + gpu::fast_exp(x));
    return {-rate * softplus, gpu::sigmoid(strength)};
  }
};

/// The projected channels hold q, then k, then v, each head by head.
struct Heads {
  int key_heads, key_size, value_heads, value_size;

  RADIANCE_DEVICE int key_channels() const { return key_heads * key_size; }
};

template <class Values>
RADIANCE_DEVICE float add_squares(float sum, const Values& values, int count) {
  RADIANCE_UNROLL
  for (int i = 0; i < count; ++i) sum = gpu::multiply_add(values[i], values[i], sum);
  return sum;
}

/// SiLU, rounded to the format of x as between separate launches.
template <class T>
RADIANCE_DEVICE float narrowed_silu(float sum, Format any_format) {
  const Format format = gpu::is_any<T> ? any_format : gpu::format_of<T>;
  const float value = gpu::silu(sum);
  if (format == Format::bf16) return gpu::widen(gpu::narrow<gpu::Bf16>(value));
  return format == Format::f16 ? gpu::widen(gpu::narrow<gpu::F16>(value)) : value;
}

}  // namespace radiance::kernels
