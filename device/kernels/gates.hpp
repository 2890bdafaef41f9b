// What the kernels around the delta rule share.
#pragma once

#include "batch.hpp"

namespace radiance::kernels {

/// The eps of an l2norm inside another op.
inline constexpr float fused_eps = 1e-6F;

/// Every law but `split`, which has no meaning without state and fails where a 16-bit pool rounds between calls.
inline std::vector<std::string> unsplit_laws() {
  return {law::rerun, law::graph, law::layout, law::padding, law::batch};
}

struct Gate {
  float log_decay;
  float beta;
};

struct Gates {
  gpu::View a, b, log_rate, dt_bias;

  explicit Gates(const Launch& call) : a(call["a"]), b(call["b"]), log_rate(call["A_log"]), dt_bias(call["dt_bias"]) {}

  struct Loaded {
    std::uint32_t a, b, log_rate, dt_bias;
  };

  RADIANCE_DEVICE Loaded load(unsigned row, unsigned head) const {
    return {a.bits(row, head), b.bits(row, head), log_rate.bits(head), dt_bias.bits(head)};
  }

  RADIANCE_DEVICE Gate operator()(const Loaded& loaded) const {
    const float x = a.value_of(loaded.a) + dt_bias.value_of(loaded.dt_bias);
    const float softplus = x > 20 ? x : gpu::fast_log(1 + gpu::fast_exp(x));
    return {-gpu::fast_exp(log_rate.value_of(loaded.log_rate)) * softplus, gpu::sigmoid(b.value_of(loaded.b))};
  }

  RADIANCE_DEVICE void prefetch(unsigned row, unsigned head) const {
    gpu::prefetch(a.address(row, head));
    gpu::prefetch(b.address(row, head));
    gpu::prefetch(log_rate.address(head));
    gpu::prefetch(dt_bias.address(head));
  }
};

/// The projected channels hold q, then k, then v, each head by head.
struct Heads {
  int key_heads, key_size, value_heads, value_size;

  RADIANCE_DEVICE int key_channels() const { return key_heads * key_size; }
  /// `part` is 0 for q, 1 for k and 2 for v.
  RADIANCE_DEVICE int channel(int part, int head, int element = 0) const {
    return part * key_channels() + head * (part < 2 ? key_size : value_size) + element;
  }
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
