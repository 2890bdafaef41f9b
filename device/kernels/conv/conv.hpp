// The causal convolution of `Width` neighbouring channels, shared by the plain and the fused kernels.
#pragma once

#include "../batch.hpp"

namespace radiance::kernels {

struct ConvOperands {
  static constexpr int most_taps = 6;
  static constexpr int served_taps = 4;

  gpu::View x, weight, bias, state;
  int channels, taps, slots;
  bool is_speculative;
  bool state_is_packed;  ///< Its channels are contiguous and aligned, as serving stores them by default.

  explicit ConvOperands(const Launch& call)
      : x(call["x"]),
        weight(call["weight"]),
        bias(call.find("bias")),
        state(call["conv_state"]),
        channels(extent(call, "x", 1)),
        taps(extent(call, "weight", 1)),
        slots(extent(call, "conv_state", 0)),
        is_speculative(call.find("num_accepted") != nullptr),
        state_is_packed(state.strides[1] == 1 && state.strides[0] % 8 == 0 && state.strides[2] % 8 == 0 &&
                        gpu::is_aligned(state.data, 16)) {
    if (taps > most_taps) throw Decline("at most 6 taps");
  }

  /// Whether a Conv of this width can have the element type of x.
  static bool is_typed(const Launch& call, int width) {
    const Format format = call["x"].format;
    const Tensor& weight = call["weight"];
    return weight.shape[1] == served_taps && weight.is_dense() && weight.format == format &&
           gpu::is_aligned(weight.data, 16) && call["conv_state"].format == format &&
           gpu::holds_packs(&call["x"], format, width) && gpu::holds_packs(call.find("bias"), format, width);
  }
};

/// Rows per thread in a prefill. They span the longest history, so only a sequence's first tile meets its state.
inline constexpr int conv_tile_rows = 8;
static_assert(conv_tile_rows >= ConvOperands::most_taps - 1);

/// A position counts tokens from the start of a sequence.
template <class T, int Width>
struct Conv : ConvOperands {
  using ConvOperands::ConvOperands;
  using Inputs = gpu::Pack<T, Width>;

  /// The taps that registers are set aside for. A shorter kernel leaves out the first ones.
  static constexpr int reach = gpu::is_any<T> ? most_taps : served_taps;
  static_assert(!gpu::is_any<T> || Width == 1);

  /// All that `Rows` tokens need, in registers: their inputs come last, after those that precede them.
  template <int Rows>
  struct Window {
    Inputs inputs[reach - 1 + Rows];
    gpu::Pack<T, Width * reach> weights;
    Inputs bias;
  };

  /// Where some channels of a sequence lie in each operand: at its first token, and at its state's first column.
  struct Place {
    gpu::Run token, weights, bias, column;
  };

  RADIANCE_DEVICE Place locate(const Sequence& sequence, unsigned channel) const {
    return {token(sequence.begin, channel),
            {weight, 1, gpu::is_any<T> ? weight.offset(channel) : Index{channel} * reach, Width * reach},
            {bias, 0, bias.offset(channel), Width},
            {state, 1, state.offset(static_cast<unsigned>(sequence.slot), channel), Width}};
  }

  /// `position` is zero, or past the reach of the history.
  template <int Rows>
  RADIANCE_DEVICE Window<Rows> load(const Place& at, const Sequence& sequence, int position) const {
    Window<Rows> window{};
    const gpu::Run first = token(at, position);
    RADIANCE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      if (i == 0 || position + i < sequence.length)
        window.inputs[reach - 1 + i] = (first + i * x.strides[0]).template load<T, Width>();
    }
    window.weights = load_weights(at.weights);
    if (bias) window.bias = at.bias.template load<T, Width>();
    if (position > 0) {
      for_each_earlier([&](int j, int index) {
        window.inputs[j] = (first + (index - history()) * x.strides[0]).template load<T, Width>();
      });
    } else if (sequence.has_history) {
      const gpu::Run oldest = column(at, sequence.accepted - 1);
      const auto run = [&](int index) { return oldest + index * state.strides[2]; };
      if (Width > 1 && state_is_packed) {
        for_each_earlier([&](int j, int index) { window.inputs[j] = run(index).template load<T, Width>(); });
      } else {
        for_each_earlier([&](int j, int index) { window.inputs[j] = run(index).template gather<T, Width>(); });
      }
    }
    return window;
  }

  /// Moves a window on by one token, to `position`.
  RADIANCE_DEVICE void slide(Window<1>& window, const Place& at, int position) const {
    RADIANCE_UNROLL
    for (int j = 0; j < reach - 1; ++j) window.inputs[j] = window.inputs[j + 1];
    window.inputs[reach - 1] = token(at, position).template load<T, Width>();
  }

  template <int Rows>
  RADIANCE_DEVICE gpu::Floats<Width> sums(const Window<Rows>& window, int row = 0) const {
    gpu::Floats<Width> result;
    RADIANCE_UNROLL
    for (int c = 0; c < Width; ++c) {
      result[c] = window.bias[c];
      RADIANCE_UNROLL
      for (int j = 0; j < reach; ++j) {
        if (has_tap(j))
          result[c] = gpu::multiply_add(window.weights[c * reach + j], window.inputs[row + j][c], result[c]);
      }
    }
    return result;
  }

  /// Updates the state after a token. A speculative step keeps every one, so that the next can roll back to any.
  RADIANCE_DEVICE void keep(const Window<1>& window, const Place& at, const Sequence& sequence, int position) const {
    if (!is_speculative && position + 1 < sequence.length) return;
    const gpu::Run first = column(at, is_speculative ? position : 0);
    const auto run = [&](int index) { return first + index * state.strides[2]; };
    if (Width > 1 && state_is_packed) {
      for_each_earlier([&](int j, int index) { run(index).store(window.inputs[j + 1]); });
    } else {
      for_each_earlier([&](int j, int index) { run(index).scatter(window.inputs[j + 1]); });
    }
  }

  /// Calls `emit(row, sums)` for a tile of a prefill.
  template <class Emit>
  RADIANCE_DEVICE void for_each_row(const Sequence& sequence, int position, int channel, const Emit& emit) const {
    const auto window = load<conv_tile_rows>(locate(sequence, channel), sequence, position);
    RADIANCE_UNROLL
    for (int i = 0; i < conv_tile_rows; ++i) {
      if (i > 0 && position + i >= sequence.length) break;
      emit(i, sums(window, i));
    }
  }

  /// Updates the state after a prefill. This falls to the thread that read it, which has the first tile.
  RADIANCE_DEVICE void keep_end(const Sequence& sequence, int channel) const {
    const Place at = locate(sequence, channel);
    Window<1> last{};
    for_each_earlier([&](int j, int index) {
      const int position = sequence.length - history() + index;
      if (position >= 0) {
        last.inputs[j + 1] = token(at, position).template load<T, Width>();
      } else if (sequence.has_history) {
        last.inputs[j + 1] = column(at, history() + position).template gather<T, Width>();
      }
    });
    keep(last, at, sequence, sequence.length - 1);
  }

  /// What the first token of a decode step is likely to read.
  RADIANCE_DEVICE void prefetch(const Place& at) const {
    at.weights.template prefetch<T>();
    at.token.template prefetch<T>();
    for_each_earlier([&](int, int index) { (at.column + index * state.strides[2]).template prefetch<T>(); });
  }

  RADIANCE_DEVICE gpu::Run token(unsigned row, unsigned channel) const { return {x, 1, x.offset(row, channel), Width}; }

 private:
  RADIANCE_DEVICE int history() const { return (gpu::is_any<T> ? taps : reach) - 1; }
  RADIANCE_DEVICE bool has_tap(int j) const { return j >= reach - 1 - history(); }

  /// Calls `visit(place in a window, index)` for each input before the current one, oldest first.
  template <class Visit>
  RADIANCE_DEVICE void for_each_earlier(const Visit& visit) const {
    RADIANCE_UNROLL
    for (int j = 0; j < reach - 1; ++j) {
      if (has_tap(j)) visit(j, j - (reach - 1 - history()));
    }
  }

  RADIANCE_DEVICE gpu::Run token(const Place& at, unsigned position) const {
    return at.token + position * x.strides[0];
  }
  RADIANCE_DEVICE gpu::Run column(const Place& at, unsigned index) const {
    return at.column + index * state.strides[2];
  }

  RADIANCE_DEVICE gpu::Pack<T, Width * reach> load_weights(const gpu::Run& first) const {
    if constexpr (gpu::is_any<T>) {
      gpu::Pack<T, reach> weights;
      RADIANCE_UNROLL
      for (int j = 0; j < reach; ++j)
        weights.words[j] = has_tap(j) ? (first + (j - (reach - taps)) * weight.strides[1]).template load<T, 1>()[0] : 0;
      return weights;
    } else {
      return first.load<T, Width * reach>();
    }
  }
};

}  // namespace radiance::kernels
