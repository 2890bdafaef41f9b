#include "conv.hpp"

#include <bit>

#include "../kernels.hpp"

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

  RADIANCE_DEVICE Run row(unsigned index, unsigned channel) const {
    return {out, 1, out.offset(index, channel), Width};
  }

  RADIANCE_DEVICE void write(const Run& destination, Floats<Width> sums) const {
    if (activates) {
      RADIANCE_UNROLL
      for (int c = 0; c < Width; ++c) sums[c] = silu(sums[c]);
    }
    destination.store<T>(sums);
  }

  RADIANCE_DEVICE void pad(int first, int count, int channel) const {
    RADIANCE_NO_UNROLL
    for (int i = 0; sequences.zeroes_pad_rows && i < count; ++i)
      row(first + i, channel).template store<T>(Floats<Width>{});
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
  int lanes_log2;  // Of the threads across a block's channels.

  RADIANCE_DEVICE int first_channel() const {
    return (block_index().x << lanes_log2) * thread_channels + (thread_index() & ((1 << lanes_log2) - 1)) * width;
  }
  RADIANCE_DEVICE int tile() const {
    return (block_index().z * grid_size().y + block_index().y) * (threads >> lanes_log2) +
           (thread_index() >> lanes_log2);
  }

  // This gets the memory going while the thread still looks for its sequence. Eight neighbours share eight lines.
  RADIANCE_DEVICE void warm_cache() const {
    const int row = tile() * conv_tile_rows + thread_index() % conv_tile_rows;
    const int channel = first_channel();
    if (channel < op.conv.channels && row < op.sequences.rows) op.conv.token(row, channel).template prefetch<T>();
  }

  RADIANCE_DEVICE void operator()() const {
    admit_next_kernel();
    RADIANCE_NO_UNROLL
    for (int part = 0; part < thread_channels / width; ++part) {
      const int channel = first_channel() + (part << lanes_log2);
      if (channel >= op.conv.channels) return;
      op.sequences.template for_each_tile<conv_tile_rows>(tile(), [&](const Sequence& sequence, int position) {
        const int first = sequence.begin + position;
        if (sequence.is_padded) return op.pad(first, smaller(conv_tile_rows, sequence.length - position), channel);
        op.conv.for_each_row(sequence, position, channel,
                             [&, rows = op.row(first, channel)](int i, const Floats<width>& sums) {
                               op.write(rows + i * op.out.strides[0], sums);
                             });
        if (position == 0) op.conv.keep_end(sequence, channel);
      });
    }
  }
};

// A thread takes few channels of one sequence, since a decode step is bound by latency.
template <class T>
struct ConvUpdate {
  static constexpr int threads = 128;
  static constexpr int width = is_any<T> ? 1 : 4;

  ActivatedConv<T, width> op;

  RADIANCE_DEVICE int first_channel() const { return (block_index().y * threads + thread_index()) * width; }

  RADIANCE_DEVICE void warm_cache() const {
    const int n = block_index().x;
    const int channel = first_channel();
    if (n >= smaller(op.sequences.count, op.sequences.rows) || channel >= op.conv.channels || channel % 16 != 0) return;
    const int slot = op.sequences.slots.guess(n);
    if (is_below(slot, op.conv.slots)) op.conv.prefetch(op.conv.locate(op.sequences.plain(n, slot), channel));
  }

  RADIANCE_DEVICE void operator()() const {
    admit_next_kernel();
    const int channel = first_channel();
    if (channel >= op.conv.channels) return;
    const Sequence sequence = op.sequences[block_index().x];
    if (sequence.length == 0) return;
    if (sequence.is_padded) return op.pad(sequence.begin, sequence.length, channel);
    const auto at = op.conv.locate(sequence, channel);
    auto window = op.conv.template load<1>(at, sequence, 0);
    RADIANCE_NO_UNROLL
    for (int position = 0; position < sequence.length; ++position) {
      if (position > 0) op.conv.slide(window, at, position);
      op.conv.keep(window, at, sequence, position);
      op.write(op.row(sequence.begin + position, channel), op.conv.sums(window));
    }
  }
};

bool is_typed(const Launch& call, int width) {
  return ConvOperands::is_typed(call, width) && holds_packs(&call["out"], call["x"].format, width);
}

void launch_prefill(const Launch& call, int block_channels) {
  with_element_type(call["x"].format, is_typed(call, ConvPrefill<Bf16>::width), [&]<class T>(T) {
    using Prefill = ConvPrefill<T>;
    const unsigned lanes = block_channels / Prefill::thread_channels;
    const int down = blocks_for(extent(call, "x", 0), Prefill::threads / lanes * conv_tile_rows);
    // Neighbouring blocks take neighbouring channels. The rows of blocks may not fit in y alone.
    const int layers = std::max(blocks_for(down, 65535), 1);
    launch(call.stream,
           {blocks_for(extent(call, "x", 1), lanes * Prefill::thread_channels), blocks_for(down, layers), layers},
           Prefill{decltype(Prefill::op)(call), std::countr_zero(lanes)});
  });
}

void launch_update(const Launch& call) {
  with_element_type(call["x"].format, is_typed(call, ConvUpdate<Bf16>::width), [&]<class T>(T) {
    using Update = ConvUpdate<T>;
    const decltype(Update::op) op(call);
    launch(call.stream,
           {op.sequences.to_cover(op.sequences.zeroes_pad_rows),
            blocks_for(op.conv.channels, Update::threads * Update::width)},
           Update{op});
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
                       .recipe = "plain",
                       .laws = law::all()});
  }
  kernels.push_back({.name = "causal_conv1d_update",
                     .op = "causal_conv1d_update",
                     .launch = launch_update,
                     .recipe = "plain",
                     .laws = law::all()});
}

}  // namespace radiance::kernels
