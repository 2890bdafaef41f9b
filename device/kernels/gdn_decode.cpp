#include "gdn_decode.hpp"

#include "conv.hpp"
#include "kernels.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

// In both sources `part` is 0 for q, 1 for k and 2 for v.
template <class T>
struct FromMemory {
  static constexpr bool needs_cluster = false;

  View q, k, v;

  explicit FromMemory(const Launch& call) : q(call["q"]), k(call["k"]), v(call["v"]) {}

  RADIANCE_DEVICE Sequence history(int /*n*/, const Sequence& sequence) const { return sequence; }
  RADIANCE_DEVICE float operator()(const Sequence& sequence, int position, const Heads& /*heads*/, int part, int head,
                                   int element) const {
    const auto read = [&](const View& view) {
      return Run(view, 2, view.offset(sequence.begin + position, head, element), 1).load<T, 1>();
    };
    return (part == 0 ? read(q) : part == 1 ? read(k) : read(v))[0];
  }
  RADIANCE_DEVICE void done_reading() const {}
  RADIANCE_DEVICE void finish(const Sequence& /*sequence*/, const Heads& /*heads*/, int /*begin*/, int /*end*/) const {}
};

// All blocks of a key head read the history of its q and k channels, so they form a cluster, and overwrite it only
// once all have read it. That needs no counter in memory.
template <class T>
struct FromConv {
  static constexpr bool needs_cluster = true;

  Conv<T, 1> conv;
  Integers<int> slots;

  explicit FromConv(const Launch& call) : conv(call), slots(&call["conv_slot"]) {}

  RADIANCE_DEVICE Sequence history(int n, Sequence sequence) const {
    sequence.slot = slots(n);
    return sequence;
  }

  RADIANCE_DEVICE float operator()(const Sequence& sequence, int position, const Heads& heads, int part, int head,
                                   int element) const {
    const int channel = part * heads.key_channels() + head * (part < 2 ? heads.key_size : heads.value_size) + element;
    float sum = 0;
    conv.template for_each_sum<1>(sequence, position, channel, [&](int, const Floats<1>& sums) { sum = sums[0]; });
    return narrowed_silu<T>(sum, conv.x.format);
  }

  RADIANCE_DEVICE void done_reading() const { arrive_in_cluster(); }

  // A block updates the v channels of its own rows. The first of the cluster takes q and k too.
  RADIANCE_DEVICE void finish(const Sequence& sequence, const Heads& heads, int begin, int end) const {
    constexpr int threads = Decode<FromConv, Any>::threads;
    const int keys = block_index().y == 0 ? heads.key_size : 0;
    const int items = 2 * keys + end - begin;
    RADIANCE_NO_UNROLL
    for (int first = 0; first < items; first += threads) {
      const int item = smaller(first + thread_index(), items - 1);
      const int part = item < keys ? 0 : item < 2 * keys ? 1 : 2;
      const int channel = part * (heads.key_channels() - keys) + (part < 2 ? block_index().z * keys : begin) + item;
      const bool exists = first + thread_index() < items;
      const auto carried = exists ? conv.carry(sequence, channel) : typename Conv<T, 1>::Carried{};
      if (first == 0) wait_for_cluster();
      if (exists) conv.store_state(sequence, channel, carried);
    }
  }
};

void launch_plain(const Launch& call) {
  const auto is_bf16 = [&](const char* name) { return call[name].format == Format::bf16; };
  launch_decode<FromMemory>(call, extent(call, "q", 1), is_bf16("q") && is_bf16("k") && is_bf16("v"));
}

void launch_fused(const Launch& call) {
  const int key_channels = extent(call, "x", 1) - extent(call, "state", 1) * extent(call, "state", 2);
  launch_decode<FromConv>(call, key_channels / (2 * extent(call, "state", 3)),
                          call["x"].format == Format::bf16 && ConvOperands::is_typed(call, 1));
}

}  // namespace

void add_gdn_decode(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "gdn_decode", .op = "gdn_decode", .launch = launch_plain, .recipe = "plain"});
  kernels.push_back(
      {.name = "gdn_fused_update", .op = "gdn_fused_update", .launch = launch_fused, .recipe = "narrow-conv"});
}

}  // namespace radiance::kernels
