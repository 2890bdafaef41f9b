#include "kernels.hpp"
#include "radiance/device/elements.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

constexpr int most_taps = 6;

// One thread walks one channel of one sequence. The block after the last sequence takes the trailing pad rows.
struct Conv {
  static constexpr int threads = 128;

  View x, weight, bias, state, cu_seqlens, slot, has_initial_state, num_accepted, out;
  int rows, sequences, channels, taps, null_slot;
  bool activates, zeroes_pad_rows;

  RADIANCE_DEVICE int boundary(int n) const { return cu_seqlens ? *cu_seqlens.at<int>(n) : n; }

  RADIANCE_DEVICE void operator()() const {
    const int n = block_index().x;
    const int channel = block_index().y * threads + thread_index();
    if (channel >= channels) return;
    const int begin = boundary(n);
    const int end = n == sequences ? rows : boundary(n + 1);
    const int place = n == sequences ? null_slot : *slot.at<int>(n);
    if (place == null_slot || begin == end) {
      for (int row = begin; zeroes_pad_rows && row < end; ++row) out.store(0, row, channel);
      return;
    }
    const int first = num_accepted ? *num_accepted.at<int>(n) - 1 : 0;
    const bool has_history = !has_initial_state || *has_initial_state.at<std::uint8_t>(n) != 0;
    float window[most_taps];
    for (int j = 1; j < taps; ++j) window[j] = has_history ? state(place, channel, first + j - 1) : 0;
    for (int j = 2; num_accepted && j < taps; ++j) state.store(window[j], place, channel, j - 2);
    for (int row = begin; row < end; ++row) {
      float sum = bias ? bias(channel) : 0;
      for (int j = 0; j < taps; ++j) {
        window[j] = j + 1 < taps ? window[j + 1] : x(row, channel);
        sum += weight(channel, j) * window[j];
      }
      out.store(activates ? silu(sum) : sum, row, channel);
      if (num_accepted) state.store(window[taps - 1], place, channel, taps - 2 + row - begin);
    }
    for (int j = 1; !num_accepted && j < taps; ++j) state.store(window[j], place, channel, j - 1);
  }
};

void launch_conv(const Launch& call) {
  const auto size = [&](const char* name, int axis) { return static_cast<int>(call[name].shape[axis]); };
  if (size("weight", 1) > most_taps) throw Decline("at most 6 taps");
  const Conv conv{View(call["x"]),
                  View(call["weight"]),
                  View(call.find("bias")),
                  View(call["conv_state"]),
                  View(call.find("cu_seqlens")),
                  View(call["slot"]),
                  View(call.find("has_initial_state")),
                  View(call.find("num_accepted")),
                  View(call["out"]),
                  size("x", 0),
                  size("slot", 0),
                  size("x", 1),
                  size("weight", 1),
                  static_cast<int>(call.integer("null_slot")),
                  call.word("activation") == "silu",
                  call.word("pad_rows") == "zero"};
  launch(call.stream, {conv.sequences + 1, static_cast<int>(ceil_div(conv.channels, Conv::threads))}, conv);
}

}  // namespace

void add_conv(std::vector<Kernel>& kernels) {
  for (const char* op : {"causal_conv1d_prefill", "causal_conv1d_update"})
    kernels.push_back({.name = op, .op = op, .launch = launch_conv, .recipe = "plain"});
}

}  // namespace radiance::kernels
