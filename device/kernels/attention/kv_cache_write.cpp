#include "../codes.hpp"
#include "../rows.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

// The keys, or the values.
struct Side {
  View rows, scale;
  Coded cache;

  Side(const Launch& call, const std::string& name)
      : rows(call[name]), scale(call.find(name + "_scale")), cache(&call[name + "_cache"]) {}
};

// A thread takes eight channels of a head. The vector path is for a cache that has the format of the rows, or FP8.
template <class T>
struct CacheWrite {
  static constexpr int threads = 128;

  Side keys, values;
  View slots;
  int tokens, heads, size, page_size;

  RADIANCE_DEVICE void store(const Side& side, Eight own, int page, int row, int head, int channel) const {
    const Coded& cache = side.cache;
    if (side.scale) {
      const float inverse = 1 / side.scale(0);
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) own[i] *= inverse;
    }
    const Index offset = cache.view.offset(page, row, head, channel);
    if (!cache.is_code) return Run(cache.view, 3, offset, size - channel).store<T>(own);
    const std::uint64_t codes = cache.encode(own);
    if constexpr (!is_any<T>) store_whole(cache.view.data + offset, codes);
    for (int i = 0; is_any<T> && i < smaller(size - channel, pack_width); ++i)
      cache.view.data[offset + i * cache.view.strides[3]] = static_cast<std::byte>(codes >> 8 * i);
  }

  RADIANCE_DEVICE void operator()() const {
    admit_next_kernel();
    const unsigned packs = (size + pack_width - 1) / pack_width;
    const unsigned item = block_index().x * threads + thread_index();
    const int token = item / packs / heads;
    if (token >= tokens) return;
    const int head = item / packs % heads;
    const int channel = item % packs * pack_width;
    const auto run = [&](const View& rows) { return Run(rows, 2, rows.offset(token, head, channel), size - channel); };
    // The compiler would put loads off until the slot has come.
    run(keys.rows).template prefetch<T>();
    run(values.rows).template prefetch<T>();
    const Index slot = *slots.at<Index>(token);
    if (slot < 0) return;
    const auto key = run(keys.rows).template load<T, pack_width>();
    const auto value = run(values.rows).template load<T, pack_width>();
    const auto page = static_cast<int>(slot / page_size);
    const auto row = static_cast<int>(slot - Index{page} * page_size);
    store(keys, widen(key), page, row, head, channel);
    store(values, widen(value), page, row, head, channel);
  }
};

void launch_write(const Launch& call) {
  const Tensor& k = call["k"];
  const auto is_fit = [&](const std::string& name) {
    const Tensor& cache = call[name + "_cache"];
    return holds_packs(&call[name], k.format, pack_width) &&
           holds_packs(&cache, cache.element_bytes() == 1 ? cache.format : k.format, pack_width);
  };
  with_element_type(k.format, is_fit("k") && is_fit("v"), [&]<class T>(T) {
    const Index items = k.shape[0] * k.shape[1] * ceil_div(k.shape[2], pack_width);
    launch(call.stream, {blocks_for(items, CacheWrite<T>::threads)},
           CacheWrite<T>{Side(call, "k"), Side(call, "v"), View(call["slot"]), extent(call, "k", 0),
                         extent(call, "k", 1), extent(call, "k", 2), extent(call, "k_cache", 1)});
  });
}

}  // namespace

void add_kv_cache_write(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "kv_cache_write",
                     .op = "kv_cache_write",
                     .launch = launch_write,
                     .recipe = "plain",
                     .laws = {law::rerun, law::graph, law::layout}});
}

}  // namespace radiance::kernels
