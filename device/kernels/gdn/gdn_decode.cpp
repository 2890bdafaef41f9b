#include "gdn_decode.hpp"

#include "../conv/conv.hpp"
#include "../kernels.hpp"
#include "../scratch.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

// A source gives each item a stream: opened at a sequence's first token, and advanced to each later one. With history,
// it has a pool of its own, and keeps each stream there. A place says where an item lies.
template <class T>
struct FromMemory {
  static constexpr bool has_history = false;
  static constexpr int width = item_width<T>;
  using Stream = Pack<T, width>;
  struct Place {
    Run first;
    Index pitch;
  };

  View q, k, v;

  explicit FromMemory(const Launch& call) : q(call["q"]), k(call["k"]), v(call["v"]) {}

  RADIANCE_DEVICE int slot(int /*n*/) const { return 0; }
  RADIANCE_DEVICE int guess_slot(int /*n*/) const { return 0; }
  RADIANCE_DEVICE bool has_slot(int /*slot*/) const { return true; }
  RADIANCE_DEVICE Place locate(const Sequence& sequence, const Heads& /*heads*/, const Item& item) const {
    const View view = item.part == 0 ? q : item.part == 1 ? k : v;
    return {{view, 2, view.offset(static_cast<unsigned>(sequence.begin), item.head, item.element), width},
            view.strides[0]};
  }
  RADIANCE_DEVICE void prefetch(const Place& at) const { at.first.template prefetch<T>(); }
  RADIANCE_DEVICE Stream open(const Place& at, const Sequence& /*sequence*/) const {
    return at.first.template load<T, width>();
  }
  RADIANCE_DEVICE void advance(Stream& stream, const Place& at, int position) const {
    stream = (at.first + position * at.pitch).template load<T, width>();
  }
  RADIANCE_DEVICE Floats<width> values(const Stream& stream) const { return widen(stream); }
};

template <class T>
struct FromConv {
  static constexpr bool has_history = true;
  static constexpr int width = item_width<T>;
  using Stream = typename Conv<T, width>::template Window<1>;
  using Place = typename Conv<T, width>::Place;

  Conv<T, width> conv;
  Integers<int> slots;

  explicit FromConv(const Launch& call) : conv(call), slots(&call["conv_slot"]) {}

  RADIANCE_DEVICE int slot(int n) const { return slots(n); }
  RADIANCE_DEVICE int guess_slot(int n) const { return slots.guess(n); }
  RADIANCE_DEVICE bool has_slot(int slot) const { return is_below(slot, conv.slots); }
  RADIANCE_DEVICE Place locate(const Sequence& sequence, const Heads& heads, const Item& item) const {
    return conv.locate(sequence, heads.channel(item.part, item.head, item.element));
  }
  RADIANCE_DEVICE void prefetch(const Place& at) const { conv.prefetch(at); }
  RADIANCE_DEVICE Stream open(const Place& at, const Sequence& sequence) const {
    return conv.template load<1>(at, sequence, 0);
  }
  RADIANCE_DEVICE void advance(Stream& stream, const Place& at, int position) const {
    conv.slide(stream, at, position);
  }
  RADIANCE_DEVICE Floats<width> values(const Stream& stream) const {
    return widen(narrowed_silu<T>(conv.sums(stream), conv.x.format));
  }
  RADIANCE_DEVICE void keep(const Stream& stream, const Place& at, const Sequence& sequence, int position) const {
    conv.keep(stream, at, sequence, position);
  }
};

void launch_plain(const Launch& call) {
  const auto is_bf16 = [&](const char* name) { return holds_packs(&call[name], Format::bf16, item_width<Bf16>); };
  launch_decode<FromMemory>(call, extent(call, "q", 1), is_bf16("q") && is_bf16("k") && is_bf16("v"));
}

// Not fused, since a block of the decode holds only some rows of a head. A wave takes one head of one sequence.
struct GatedNorm {
  static constexpr int threads = 32;

  Sequences sequences;
  View x, z, weight, out;
  int size;
  float eps;
  bool is_silu;

  RADIANCE_DEVICE void operator()() const {
    const Sequence sequence = sequences[block_index().x];
    const int head = block_index().y;
    if (sequence.is_padded && !sequences.zeroes_pad_rows) return;
    for (int row = sequence.begin; row < sequence.begin + sequence.length; ++row) {
      float squares = 0;
      for (int i = thread_index(); i < size && !sequence.is_padded; i += threads)
        squares = multiply_add(x(row, head, i), x(row, head, i), squares);
      const float factor = fast_rsqrt(lane_sum<threads>(squares) / static_cast<float>(size) + eps);
      for (int i = thread_index(); i < size; i += threads)
        out.store(sequence.is_padded ? 0 : x(row, head, i) * factor * weight(i) * gate(z(row, head, i)), row, head, i);
    }
  }

  RADIANCE_DEVICE float gate(float value) const { return is_silu ? silu(value) : sigmoid(value); }
};

Tensor unrounded_output(const Launch& call, ScratchTensors& scratch) {
  return call.find("z") != nullptr ? scratch.take(Format::f32, call["out"].shape) : Tensor();
}

void launch_with_norm(const Launch& call) {
  if (call.find("z") == nullptr) return launch_plain(call);
  ScratchTensors scratch(call);
  Launch first = call;
  const Tensor& rows = first.operands["out"] = unrounded_output(call, scratch);
  launch_plain(first);
  const Sequences sequences(call, "out");
  launch(call.stream, {sequences.to_cover(true), extent(call, "out", 1)},
         GatedNorm{sequences, View(rows), View(call["z"]), View(call["norm_weight"]), View(call["out"]),
                   extent(call, "out", 2), static_cast<float>(call.real("norm_eps")),
                   call.word("norm_activation") == "silu"});
}

int fused_key_heads(const Launch& call) {
  const int key_channels = extent(call, "x", 1) - extent(call, "state", 1) * extent(call, "state", 2);
  return key_channels / (2 * extent(call, "state", 3));
}

Index fused_scratch_bytes(const Launch& call) {
  return Index{sizeof(Arrivals::Word)} * extent(call, "slot", 0) * fused_key_heads(call);
}

void launch_fused(const Launch& call) {
  launch_decode<FromConv>(call, fused_key_heads(call),
                          call["x"].format == Format::bf16 && ConvOperands::is_typed(call, item_width<Bf16>));
}

}  // namespace

void add_gdn_decode(std::vector<Kernel>& kernels) {
  Narrowing with_norm{
      {"z", {"no", "no", "no", "yes"}}, {"norm_eps", {"1e-06", "1e-05"}}, {"norm_activation", {"silu", "sigmoid"}}};
  with_norm.merge(any_eps());
  kernels.push_back({.name = "gdn_decode",
                     .op = "gdn_decode",
                     .launch = launch_with_norm,
                     .scratch_bytes = scratch_for(unrounded_output),
                     .recipe = "plain",
                     .serves = with_norm,
                     .laws = unsplit_laws()});
  kernels.push_back({.name = "gdn_fused_update",
                     .op = "gdn_fused_update",
                     .launch = launch_fused,
                     .scratch_bytes = fused_scratch_bytes,
                     .recipe = "narrow-conv",
                     .serves = any_eps(),
                     .laws = unsplit_laws()});
}

}  // namespace radiance::kernels
