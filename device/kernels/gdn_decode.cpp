#include "gdn_decode.hpp"

#include "conv.hpp"
#include "kernels.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

// A source gives each item a stream: opened at a sequence's first token, and advanced to each later one. With history,
// it has a pool of its own, and keeps each stream there.
template <class T>
struct FromMemory {
  static constexpr bool has_history = false;
  using Stream = Pack<T, 1>;

  View q, k, v;

  explicit FromMemory(const Launch& call) : q(call["q"]), k(call["k"]), v(call["v"]) {}

  RADIANCE_DEVICE Run run(unsigned row, const Item& item) const {
    const View view = item.part == 0 ? q : item.part == 1 ? k : v;
    return {view, 2, view.offset(row, item.head, item.element), 1};
  }

  RADIANCE_DEVICE int slot(int /*n*/) const { return 0; }
  RADIANCE_DEVICE void prefetch(int n, const Heads& /*heads*/, const Item& item) const {
    run(n, item).template prefetch<T>();
  }
  RADIANCE_DEVICE Stream open(const Sequence& sequence, const Heads& /*heads*/, const Item& item) const {
    return run(sequence.begin, item).template load<T, 1>();
  }
  RADIANCE_DEVICE void advance(Stream& stream, const Sequence& sequence, int position, const Heads& /*heads*/,
                               const Item& item) const {
    stream = run(sequence.begin + position, item).template load<T, 1>();
  }
  RADIANCE_DEVICE float value(const Stream& stream) const { return stream[0]; }
};

template <class T>
struct FromConv {
  static constexpr bool has_history = true;
  using Stream = typename Conv<T, 1>::template Window<1>;

  Conv<T, 1> conv;
  Integers<int> slots;

  explicit FromConv(const Launch& call) : conv(call), slots(&call["conv_slot"]) {}

  static RADIANCE_DEVICE int channel(const Heads& heads, const Item& item) {
    return heads.channel(item.part, item.head, item.element);
  }

  RADIANCE_DEVICE int slot(int n) const { return slots(n); }
  RADIANCE_DEVICE void prefetch(int n, const Heads& heads, const Item& item) const {
    conv.prefetch(n, slots.guess(n, conv.slots), channel(heads, item));
  }
  RADIANCE_DEVICE Stream open(const Sequence& sequence, const Heads& heads, const Item& item) const {
    return conv.template load<1>(sequence, 0, channel(heads, item));
  }
  RADIANCE_DEVICE void advance(Stream& stream, const Sequence& sequence, int position, const Heads& heads,
                               const Item& item) const {
    conv.slide(stream, sequence, position, channel(heads, item));
  }
  RADIANCE_DEVICE float value(const Stream& stream) const {
    return narrowed_silu<T>(conv.sums(stream)[0], conv.x.format);
  }
  RADIANCE_DEVICE void keep(const Stream& stream, const Sequence& sequence, int position, const Heads& heads,
                            const Item& item) const {
    conv.keep(stream, sequence, position, channel(heads, item));
  }
};

void launch_plain(const Launch& call) {
  const auto is_bf16 = [&](const char* name) { return call[name].format == Format::bf16; };
  launch_decode<FromMemory>(call, extent(call, "q", 1), is_bf16("q") && is_bf16("k") && is_bf16("v"));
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
                          call["x"].format == Format::bf16 && ConvOperands::is_typed(call, 1));
}

}  // namespace

void add_gdn_decode(std::vector<Kernel>& kernels) {
  kernels.push_back(
      {.name = "gdn_decode", .op = "gdn_decode", .launch = launch_plain, .recipe = "plain", .laws = unsplit_laws()});
  kernels.push_back({.name = "gdn_fused_update",
                     .op = "gdn_fused_update",
                     .launch = launch_fused,
                     .scratch_bytes = fused_scratch_bytes,
                     .recipe = "narrow-conv",
                     .laws = unsplit_laws()});
}

}  // namespace radiance::kernels
