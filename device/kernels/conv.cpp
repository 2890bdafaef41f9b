#include "conv.hpp"

#include "kernels.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

template <class T, int Width>
struct ActivatedConv {
  Sequences sequences;
  Conv<T, Width> conv;
  View out;
  bool activates;

  explicit ActivatedConv(const Launch& call)
      : sequences(call, "x"), conv(call), out(call["out"]), activates(call.word("activation") == "silu") {}

  RADIANCE_DEVICE void store(int row, int channel, const Floats<Width>& values) const {
    Run(out, 1, out.offset(row, channel), Width).store<T>(values);
  }

  template <int Rows>
  RADIANCE_DEVICE void write_rows(const Sequence& sequence, int position, int channel) const {
    const int first = sequence.begin + position;
    if (sequence.is_padded) {
      const int count = sequences.zeroes_pad_rows ? smaller(Rows, sequence.length - position) : 0;
      RADIANCE_NO_UNROLL
      for (int i = 0; i < count; ++i) store(first + i, channel, {});
      return;
    }
    conv.template for_each_sum<Rows>(sequence, position, channel, [&](int i, Floats<Width> sums) {
      if (activates) {
        RADIANCE_UNROLL
        for (int c = 0; c < Width; ++c) sums[c] = silu(sums[c]);
      }
      store(first + i, channel, sums);
    });
  }
};

// A thread takes 8 channels of a tile of rows: neighbours as one vector, or on the general path one at a time.
template <class T>
struct ConvPrefill {
  static constexpr int threads = 256;
  static constexpr int resident_blocks = 2;
  static constexpr int thread_channels = 8;
  static constexpr int width = is_any<T> ? 1 : thread_channels;

  ActivatedConv<T, width> op;
  int lanes;  // Threads across a block's channels.

  RADIANCE_DEVICE void operator()() const {
    admit_next_kernel();
    const int block_channels = lanes * thread_channels;
    const int across = (op.conv.channels + block_channels - 1) / block_channels;
    const int first = block_index().x % across * block_channels + thread_index() % lanes * width;
    const int tile = block_index().x / across * (threads / lanes) + thread_index() / lanes;
    RADIANCE_NO_UNROLL
    for (int part = 0; part < thread_channels / width; ++part) {
      const int channel = first + part * lanes;
      if (channel >= op.conv.channels) return;
      op.sequences.template for_each_tile<conv_tile_rows>(tile, [&](const Sequence& sequence, int position) {
        op.template write_rows<conv_tile_rows>(sequence, position, channel);
        if (position == 0 && !sequence.is_padded)
          op.conv.store_state(sequence, channel, op.conv.carry(sequence, channel));
      });
    }
  }
};

// A thread takes one channel of one sequence, since a decode step is bound by latency.
template <class T>
struct ConvUpdate {
  static constexpr int threads = 256;

  ActivatedConv<T, 1> op;

  RADIANCE_DEVICE void operator()() const {
    admit_next_kernel();
    const int channel = block_index().y * threads + thread_index();
    if (channel >= op.conv.channels) return;
    const Sequence sequence = op.sequences[block_index().x];
    RADIANCE_NO_UNROLL
    for (int position = 0; position < sequence.length; ++position)
      op.template write_rows<1>(sequence, position, channel);
    if (sequence.length > 0 && !sequence.is_padded)
      op.conv.store_state(sequence, channel, op.conv.carry(sequence, channel));
  }
};

bool is_typed(const Launch& call, int width) {
  return ConvOperands::is_typed(call, width) && holds_packs(&call["out"], call["x"].format, width);
}

void launch_prefill(const Launch& call, int block_channels) {
  with_element_type(call["x"].format, is_typed(call, ConvPrefill<Bf16>::width), [&]<class T>(T) {
    using Prefill = ConvPrefill<T>;
    const Prefill prefill{decltype(Prefill::op)(call), block_channels / Prefill::thread_channels};
    const int down = blocks_for(prefill.op.sequences.rows, Prefill::threads / prefill.lanes * conv_tile_rows);
    launch(call.stream, {down * blocks_for(prefill.op.conv.channels, block_channels)}, prefill);
  });
}

void launch_update(const Launch& call) {
  with_element_type(call["x"].format, is_typed(call, 1), [&]<class T>(T) {
    const ActivatedConv<T, 1> op(call);
    launch(call.stream,
           {op.sequences.to_cover(op.sequences.zeroes_pad_rows), blocks_for(op.conv.channels, ConvUpdate<T>::threads)},
           ConvUpdate<T>{op});
  });
}

}  // namespace

void add_conv(std::vector<Kernel>& kernels) {
  constexpr int default_block = 256;
  const std::string prefill = "causal_conv1d_prefill";
  for (const int block : {256, 512, 1024, 2048}) {
    kernels.push_back({.name = block == default_block ? prefill : prefill + ".block" + std::to_string(block),
                       .op = prefill,
                       .launch = [block](const Launch& call) { launch_prefill(call, block); },
                       .recipe = "plain"});
  }
  kernels.push_back(
      {.name = "causal_conv1d_update", .op = "causal_conv1d_update", .launch = launch_update, .recipe = "plain"});
}

}  // namespace radiance::kernels
