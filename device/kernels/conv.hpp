// The causal convolution of `Width` neighbouring channels, shared by the plain and the fused kernels.
#pragma once

#include "batch.hpp"

namespace radiance::kernels {

struct ConvOperands {
  static constexpr int most_taps = 6;
  static constexpr int served_taps = 4;

  gpu::View x, weight, bias, state;
  int channels, taps;
  bool is_speculative;

  explicit ConvOperands(const Launch& call)
      : x(call["x"]),
        weight(call["weight"]),
        bias(call.find("bias")),
        state(call["conv_state"]),
        channels(extent(call, "x", 1)),
        taps(extent(call, "weight", 1)),
        is_speculative(call.find("num_accepted") != nullptr) {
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

/// A position counts tokens from the start of a sequence. Negative ones lie in its history.
template <class T, int Width>
struct Conv : ConvOperands {
  using ConvOperands::ConvOperands;
  using Inputs = gpu::Pack<T, Width>;

  /// The taps that registers are set aside for. A shorter kernel leaves out the first ones.
  static constexpr int reach = gpu::is_any<T> ? most_taps : served_taps;
  static_assert(!gpu::is_any<T> || Width == 1);

  /// The first columns of a sequence's next state.
  struct Carried {
    Inputs columns[reach - 1];
  };

  /// Calls `emit(row, sums)` for up to `Rows` tokens. Every load is issued before the first is used.
  template <int Rows, class Emit>
  RADIANCE_DEVICE void for_each_sum(const Sequence& sequence, int position, int channel, const Emit& emit) const {
    Inputs window[reach - 1 + Rows];
    RADIANCE_UNROLL
    for (int i = 0; i < Rows; ++i)
      window[reach - 1 + i] = token(sequence, gpu::smaller(position + i, sequence.length - 1), channel);
    RADIANCE_UNROLL
    for (int j = 0; j < reach - 1; ++j)
      window[j] = has_tap(j) ? input(sequence, position - (reach - 1) + j, channel) : Inputs{};
    const gpu::Pack<T, Width * reach> weights = load_weights(channel);
    const Inputs offsets = bias ? gpu::Run(bias, 0, bias.offset(channel), Width).template load<T, Width>() : Inputs{};
    RADIANCE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      if (i > 0 && position + i >= sequence.length) break;
      gpu::Floats<Width> sums;
      RADIANCE_UNROLL
      for (int c = 0; c < Width; ++c) {
        sums[c] = offsets[c];
        RADIANCE_UNROLL
        for (int j = 0; j < reach; ++j) {
          if (has_tap(j)) sums[c] = gpu::multiply_add(weights[c * reach + j], window[i + j][c], sums[c]);
        }
      }
      emit(i, sums);
    }
  }

  /// The state is updated in two steps, so that a kernel can wait for other readers between them.
  RADIANCE_DEVICE Carried carry(const Sequence& sequence, int channel) const {
    Carried carried{};
    RADIANCE_UNROLL
    for (int j = 0; j < reach - 1; ++j) {
      if (j < history()) carried.columns[j] = input(sequence, first_kept(sequence) + j, channel);
    }
    return carried;
  }

  RADIANCE_DEVICE void store_state(const Sequence& sequence, int channel, const Carried& carried) const {
    RADIANCE_UNROLL
    for (int j = 0; j < reach - 1; ++j) {
      if (j < history()) column(sequence, channel, j).scatter(carried.columns[j]);
    }
    if constexpr (Width == 1) {
      RADIANCE_NO_UNROLL
      for (int position = 1; is_speculative && position < sequence.length; ++position)
        column(sequence, channel, history() - 1 + position).scatter(token(sequence, position, channel));
    }
  }

 private:
  RADIANCE_DEVICE int history() const { return (gpu::is_any<T> ? taps : reach) - 1; }
  RADIANCE_DEVICE bool has_tap(int j) const { return j >= reach - 1 - history(); }
  // A speculative step keeps every new token, so that the next one can roll back to any of them.
  RADIANCE_DEVICE int first_kept(const Sequence& sequence) const {
    return (is_speculative ? 1 : sequence.length) - history();
  }

  RADIANCE_DEVICE gpu::Run column(const Sequence& sequence, int channel, int index) const {
    return {state, 1, state.offset(sequence.slot, channel, index), Width};
  }
  RADIANCE_DEVICE Inputs token(const Sequence& sequence, int position, int channel) const {
    return gpu::Run(x, 1, x.offset(sequence.begin + position, channel), Width).template load<T, Width>();
  }
  RADIANCE_DEVICE Inputs input(const Sequence& sequence, int position, int channel) const {
    if (position >= 0) return token(sequence, position, channel);
    if (!sequence.has_history) return {};
    return column(sequence, channel, sequence.accepted - 1 + history() + position).template gather<T, Width>();
  }

  RADIANCE_DEVICE gpu::Pack<T, Width * reach> load_weights(int channel) const {
    if constexpr (gpu::is_any<T>) {
      gpu::Pack<T, reach> weights;
      RADIANCE_UNROLL
      for (int j = 0; j < reach; ++j) weights.words[j] = has_tap(j) ? weight(channel, j - (reach - taps)) : 0;
      return weights;
    } else {
      return gpu::Run(weight, 1, Index{channel} * reach, Width * reach).template load<T, Width * reach>();
    }
  }
};

/// Rows per thread in a prefill. They span the longest history, so only a sequence's first tile meets its state.
inline constexpr int conv_tile_rows = 8;
static_assert(conv_tile_rows >= ConvOperands::most_taps - 1);

}  // namespace radiance::kernels
