// Host kernels with state: the causal convolution in f32, for prefill and for plain or varlen decode.
#include <cmath>
#include <radiance/plugin.hpp>

namespace {

using radiance::plugin::Buffer;
using radiance::plugin::Call;

template <class T, class... Indices>
T& at(const Buffer& buffer, Indices... indices) {
  int axis = 0;
  T* element = buffer.data<T>();
  ((element += indices * buffer.stride(axis++)), ...);
  return *element;
}

void convolve(const Call& call) {
  const Buffer x = call["x"], weight = call["weight"], state = call["conv_state"], out = call["out"];
  const Buffer bias = call.optional("bias"), bounds = call.optional("cu_seqlens");
  const Buffer has_history = call.optional("has_initial_state");
  const int64_t history = weight.size(1) - 1;
  const bool activates = call.word("activation") == "silu";
  for (int64_t n = 0; n < call["slot"].size(0); ++n) {
    const int64_t slot = at<int32_t>(call["slot"], n);
    const int64_t begin = bounds ? at<int32_t>(bounds, n) : n, end = bounds ? at<int32_t>(bounds, n + 1) : n + 1;
    if (slot == call.integer("null_slot") || begin == end) continue;
    for (int64_t channel = 0; channel < x.size(1); ++channel) {
      std::vector<float> inputs(history);
      for (int64_t j = 0; j < history && (!has_history || at<bool>(has_history, n)); ++j)
        inputs[j] = at<float>(state, slot, channel, j);
      for (int64_t row = begin; row < end; ++row) {
        inputs.push_back(at<float>(x, row, channel));
        float sum = bias ? at<float>(bias, channel) : 0;
        for (int64_t j = 0; j <= history; ++j) sum += at<float>(weight, channel, j) * inputs[row - begin + j];
        at<float>(out, row, channel) = activates ? sum / (1 + std::exp(-sum)) : sum;
      }
      for (int64_t j = 0; j < history; ++j) at<float>(state, slot, channel, j) = inputs[end - begin + j];
    }
  }
}

}  // namespace

RADIANCE_PLUGIN(plugin) {
  const std::string served = "dtype=f32 null_slot=0 null_slot=-1 pad_rows=untouched";
  plugin.add("my_conv_prefill", "causal_conv1d_prefill", "host", convolve).serves(served);
  plugin.add("my_conv_update", "causal_conv1d_update", "host", convolve)
      .serves(served)
      .serves("mode=plain mode=varlen");
}
