// What the kernels around the delta rule share.
#pragma once

#include "../batch.hpp"

namespace radiance::kernels {

/// What a kernel with an l2norm inside serves.
inline Narrowing any_eps() { return {{"eps", {"1e-06", "1e-06", "1e-05"}}}; }

/// Every law but `split`, which has no meaning without state and fails where a 16-bit pool rounds between calls.
inline std::vector<std::string> unsplit_laws() {
  return {law::rerun, law::graph, law::layout, law::padding, law::batch};
}

struct Gate {
  float log_decay;
  float beta;
};

struct Gates {
  /// A gate depends on one element each of a, b, A_log and dt_bias.
  static constexpr int inputs = 4;

  struct Operand {
    gpu::Scalar first;
    Index row_bytes, head_bytes;

    explicit Operand(const Tensor& tensor)
        : first{tensor.data, tensor.format},
          row_bytes(tensor.rank() > 1 ? tensor.strides[0] * tensor.element_bytes() : 0),
          head_bytes(tensor.strides.back() * tensor.element_bytes()) {}
  };
  Operand operands[inputs];

  explicit Gates(const Launch& call)
      : operands{Operand(call["a"]), Operand(call["b"]), Operand(call["A_log"]), Operand(call["dt_bias"])} {}

  RADIANCE_DEVICE gpu::Scalar input(int index, unsigned row, unsigned head) const {
    const Operand& operand = operands[index];
    return {operand.first.address + row * operand.row_bytes + head * operand.head_bytes, operand.first.format};
  }

  /// `value(index)` gives each input.
  template <class Value>
  static RADIANCE_DEVICE Gate from(const Value& value) {
    const float x = value(0) + value(3);
    const float softplus = x > 20 ? x : gpu::fast_log(1 + gpu::fast_exp(x));
    return {-gpu::fast_exp(value(2)) * softplus, gpu::sigmoid(value(1))};
  }

  RADIANCE_DEVICE Gate operator()(unsigned row, unsigned head) const {
    gpu::Scalar::Halves loaded[inputs];
    RADIANCE_UNROLL
    for (int i = 0; i < inputs; ++i) loaded[i] = input(i, row, head).load();
    return from([&](int i) { return input(i, row, head).value(loaded[i]); });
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
template <class T, int Width>
RADIANCE_DEVICE gpu::Pack<T, Width> narrowed_silu(gpu::Floats<Width> values, Format any_format) {
  RADIANCE_UNROLL
  for (int i = 0; i < Width; ++i) {
    values[i] = gpu::silu(values[i]);
    if (gpu::is_any<T> && any_format == Format::bf16) values[i] = gpu::widen(gpu::narrow<gpu::Bf16>(values[i]));
    if (gpu::is_any<T> && any_format == Format::f16) values[i] = gpu::widen(gpu::narrow<gpu::F16>(values[i]));
  }
  return gpu::narrow_pack<T>(values);
}

}  // namespace radiance::kernels
