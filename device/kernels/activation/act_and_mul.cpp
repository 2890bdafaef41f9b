#include "../quant/quantized.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

struct Gated {
  enum class Activation : std::uint8_t { silu, gelu, gelu_tanh, sigmoid };

  RowView gate, up;
  Activation activation;

  explicit Gated(const Launch& call) : gate(&call["gate"]), up(&call["up"]) {
    const std::string& word = call.word("activation");
    activation = word == "silu"      ? Activation::silu
                 : word == "gelu"    ? Activation::gelu
                 : word == "sigmoid" ? Activation::sigmoid
                                     : Activation::gelu_tanh;
    // One gate serves the whole row.
    if (gate.channels == 1) gate.view.strides[1] = 0;
    gate.channels = up.channels;
  }

  RADIANCE_DEVICE float by_sigmoid(float x) const {
    // (1 + tanh(z)) / 2 is sigmoid(2 z).
    const float inner = activation == Activation::gelu_tanh ? x * multiply_add(x * x, 0.0713548163F, 1.59576912F) : x;
    return fast_divide(activation == Activation::sigmoid ? 1 : x, 1 + fast_exp(-inner));
  }

  template <class T>
  RADIANCE_DEVICE auto open(const RowPlace& place) const {
    return [this, gate_row = HeldRow<T>(gate[place.row], place), up_row = HeldRow<T>(up[place.row], place)](int channel,
                                                                                                            int turn) {
      const Eight gates = gate_row(channel, turn);
      Eight values = up_row(channel, turn);
      if (activation == Activation::gelu) {
        RADIANCE_UNROLL
        for (int i = 0; i < pack_width; ++i) values[i] *= 0.5F * gates[i] * (1 + erff(gates[i] * 0.707106781F));
      } else {
        RADIANCE_UNROLL
        for (int i = 0; i < pack_width; ++i) values[i] *= by_sigmoid(gates[i]);
      }
      return values;
    };
  }
};

void launch_act_and_mul(const Launch& call) {
  launch_rows(call, call["up"], {"gate", "up", "out"}, Gated(call), Stored{RowView(&call["out"])});
}

void launch_act_and_mul_quant(const Launch& call) {
  launch_quantized(call, call["up"], {"gate", "up", "out"}, Gated(call));
}

}  // namespace

void add_act_and_mul(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "act_and_mul",
                     .op = "act_and_mul",
                     .launch = launch_act_and_mul,
                     .recipe = "plain",
                     .laws = unsplit_laws()});
  kernels.push_back(quantizing_kernel("act_and_mul_quant", launch_act_and_mul_quant, "plain"));
}

}  // namespace radiance::kernels
