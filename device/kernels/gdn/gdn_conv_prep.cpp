#include "../conv/conv.hpp"
#include "../kernels.hpp"
#include "gates.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

constexpr int chunk_tokens = 64;

// A block takes 64 rows, and each of its groups of 32 lanes one tile of them. Blocks across take the heads of q, k and
// v in turn: two heads of 128 on the vector path, one of any size on the general path. The first blocks of the
// grid take the gates, whose chain of loads is the longest.
template <class T>
struct ConvPrep {
  static constexpr int groups = chunk_tokens / conv_tile_rows;
  static constexpr int threads = 32 * groups;
  static constexpr int resident_blocks = 2;
  static constexpr int width = is_any<T> ? 1 : 8;
  static constexpr int lanes = is_any<T> ? 32 : 16;
  static constexpr int block_heads = 32 / lanes;

  using Values = Pack<T, width>;

  Sequences sequences;
  Conv<T, width> conv;
  Gates gates;
  View q, k, v, g, beta;
  Heads heads;
  int chunks, across;
  float eps;

  // One head of q, k or v. Its `out` is indexed by row and element.
  struct Head {
    View out;
    Index offset;
    int channel, size;
    bool normalizes;

    RADIANCE_DEVICE void store(unsigned first, int i, unsigned element, const Values& values) const {
      (Run(out, 2, offset + out.offset(first, 0, element), width) + i * out.strides[0]).store(values);
    }
  };

  RADIANCE_DEVICE Head head_at(int index) const {
    const int count = heads.key_heads;
    const int part = index < count ? 0 : index < 2 * count ? 1 : 2;
    const int head = index - part * count;
    const View out = part == 0 ? q : part == 1 ? k : v;
    return {out, out.offset(0, head), heads.channel(part, head), part < 2 ? heads.key_size : heads.value_size,
            part < 2};
  }

  template <class Emit>
  RADIANCE_DEVICE void for_each_row(const Sequence& sequence, int position, int channel, const Emit& emit) const {
    conv.for_each_row(sequence, position, channel,
                      [&](int i, const Floats<width>& sums) { emit(i, narrowed_silu<T>(sums, conv.x.format)); });
  }

  RADIANCE_DEVICE void write_tile(const Head& head, const Sequence& sequence, int position) const {
    const int first = thread_index() % lanes * width;
    const int row = sequence.begin + position;
    const int count = smaller(conv_tile_rows, sequence.length - position);
    const int end = is_any<T> ? head.size : first + 1;
    if (sequence.is_padded) {
      RADIANCE_NO_UNROLL
      for (int i = 0; sequences.zeroes_pad_rows && i < count; ++i) {
        for (int element = first; element < end; element += lanes) head.store(row, i, element, {});
      }
      return;
    }
    // The general path cannot keep a head in registers, so it runs the convolution twice.
    Floats<conv_tile_rows> squares{};
    if (is_any<T> && head.normalizes) {
      RADIANCE_NO_UNROLL
      for (int element = first; element < end; element += lanes) {
        for_each_row(sequence, position, head.channel + element,
                     [&](int i, const Values& values) { squares[i] = add_squares(squares[i], values, width); });
      }
      RADIANCE_UNROLL
      for (int i = 0; i < conv_tile_rows; ++i) {
        if (i < count) squares[i] = lane_sum<lanes>(squares[i]);
      }
    }
    RADIANCE_NO_UNROLL
    for (int element = first; element < end; element += lanes) {
      const int channel = head.channel + element;
      for_each_row(sequence, position, channel, [&](int i, Values values) {
        if (head.normalizes) {
          const float sum = is_any<T> ? squares[i] : lane_sum<lanes>(add_squares(0, values, width));
          const float scale = fast_rsqrt(sum + eps);
          Floats<width> scaled;
          RADIANCE_UNROLL
          for (int c = 0; c < width; ++c) scaled[c] = values[c] * scale;
          values = narrow_pack<T>(scaled);
        }
        head.store(row, i, element, values);
      });
      if (position == 0) conv.keep_end(sequence, channel);
    }
  }

  // Lanes take tokens, and scan half a chunk at a time.
  RADIANCE_DEVICE void write_gates(const Sequence& sequence, int position) const {
    if (sequence.is_padded && !sequences.zeroes_pad_rows) return;
    const int lane = thread_index() % 32;
    const int end = smaller(position + chunk_tokens, sequence.length);
    for (int head = thread_index() / 32; head < heads.value_heads; head += groups) {
      float before = 0;
      for (int first = position; first < end; first += 32) {
        const int row = sequence.begin + first + lane;
        const bool exists = first + lane < end;
        const Gate gate = exists && !sequence.is_padded ? gates(row, head) : Gate{};
        float sum = gate.log_decay;
        RADIANCE_UNROLL
        for (int distance = 1; distance < 32; distance *= 2) {
          const float earlier = shuffle(sum, lane - distance);
          if (lane >= distance) sum += earlier;
        }
        sum += before;
        before = shuffle(sum, 31);
        if (!exists) continue;
        g.store(sum, row, head);
        beta.store(gate.beta, row, head);
      }
    }
  }

  RADIANCE_DEVICE void warm_cache() const {
    const int index = block_index().x - chunks;
    if (index < 0) {
      // Rows of a and b. A chunk that starts in this block's rows may end in the next one's.
      const int row = block_index().x * chunk_tokens + thread_index() / 2;
      if (row < sequences.rows) prefetch(gates.input(thread_index() % 2, row, 0).address);
      return;
    }
    const int row =
        index / across * chunk_tokens + thread_index() / 32 * conv_tile_rows + thread_index() % conv_tile_rows;
    if (row < sequences.rows)
      conv.token(row, (index % across * 32 + thread_index() % 32) * width).template prefetch<T>();
  }

  RADIANCE_DEVICE void operator()() const {
    admit_next_kernel();
    const int index = block_index().x - chunks;
    if (index < 0) {
      return sequences.for_each_tile<chunk_tokens>(
          block_index().x, [&](const Sequence& sequence, int position) { write_gates(sequence, position); });
    }
    const Head head = head_at(index % across * block_heads + thread_index() % 32 / lanes);
    sequences.for_each_tile<conv_tile_rows>(
        index / across * groups + thread_index() / 32,
        [&](const Sequence& sequence, int position) { write_tile(head, sequence, position); });
  }
};

void launch_conv_prep(const Launch& call) {
  const Heads heads{extent(call, "q", 1), extent(call, "q", 2), extent(call, "v", 1), extent(call, "v", 2)};
  const auto launch_as = [&]<class T>(T) {
    using Prep = ConvPrep<T>;
    const int chunks = blocks_for(extent(call, "x", 0), chunk_tokens);
    const int across = (2 * heads.key_heads + heads.value_heads) / Prep::block_heads;
    launch(call.stream, {chunks * (1 + across)},
           Prep{Sequences(call, "x"), Conv<T, Prep::width>(call), Gates(call), View(call["q"]), View(call["k"]),
                View(call["v"]), View(call["g"]), View(call["beta"]), heads, chunks, across,
                static_cast<float>(call.real("eps"))});
  };
  constexpr int width = ConvPrep<Bf16>::width;
  bool is_served = ConvOperands::is_typed(call, width) && heads.key_size == 128 && heads.value_size == 128 &&
                   heads.value_heads % 2 == 0;
  for (const char* name : {"x", "q", "k", "v"}) is_served &= holds_packs(&call[name], Format::bf16, width);
  is_served ? launch_as(Bf16{}) : launch_as(Any{});
}

}  // namespace

void add_gdn_conv_prep(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "gdn_conv_prep",
                     .op = "gdn_conv_prep",
                     .launch = launch_conv_prep,
                     .recipe = "narrow-conv",
                     .serves = any_eps(),
                     .laws = {law::rerun, law::graph, law::padding}});
}

}  // namespace radiance::kernels
