// The KV write, attention and the merge of its parts. They are plain subjects for the oracle, and not tuned.
#include "../codes.hpp"
#include "../gdn/gates.hpp"
#include "../kernels.hpp"
#include "radiance/core/error.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

float lse_unit(const Launch& call) { return call.word("lse_base") == "2" ? 0.693147181F : 1; }

// A block takes a token.
struct CacheWrite {
  static constexpr int threads = 64;

  View rows, scale, slots;
  Coded cache;
  int page_size, heads, size;

  RADIANCE_DEVICE void operator()() const {
    const int token = block_index().x;
    const Index slot = *slots.at<Index>(token);
    for (int i = thread_index(); slot >= 0 && i < heads * size; i += threads) {
      const float value = rows(token, i / size, i % size);
      cache.store(scale ? value / scale(0) : value, slot / page_size, slot % page_size, i / size, i % size);
    }
  }
};

void launch_write(const Launch& call) {
  for (const std::string name : {"k", "v"}) {
    launch(call.stream, {extent(call, name, 0)},
           CacheWrite{View(call[name]), View(call.find(name + "_scale")), View(call["slot"]),
                      Coded(&call[name + "_cache"]), extent(call, "k_cache", 1), extent(call, name, 1),
                      extent(call, name, 2)});
  }
}

// A block takes one head of one token, and its keys in tiles. Each thread scores one key, then sums some channels.
struct Attention {
  static constexpr int threads = 32;
  static constexpr int largest_size = 576;

  struct Shared {
    float query[largest_size], sums[largest_size], weights[threads], scores[threads];
    Index values[threads];  ///< The offset of each key's row in v_cache.
  };

  Coded q, k_cache, v_cache;
  View q_scale, k_scale, v_scale, sinks, out, lse;
  Integers<int> cu_seqlens, kv_lengths, block_table;
  int sequences, heads, ratio, size, page_size, window;
  float scale, softcap, unit;
  bool is_causal, zeroes_pad_rows;

  RADIANCE_DEVICE int sequence_of(int token) const {
    int first = 0;
    for (int last = sequences; first < last;) {
      const int middle = (first + last) / 2;
      if (cu_seqlens(middle + 1) > token) {
        last = middle;
      } else {
        first = middle + 1;
      }
    }
    return first;
  }

  RADIANCE_DEVICE float score(Shared& shared, int sequence, int kv_head, int key) const {
    const int block = block_table(sequence, key / page_size);
    const Index row = k_cache.view.offset(block, key % page_size, kv_head);
    shared.values[thread_index()] = v_cache.view.offset(block, key % page_size, kv_head);
    float sum = 0;
    for (int i = 0; i < size; ++i) sum += shared.query[i] * k_cache.at(row, k_cache.view.strides[3], i);
    sum *= scale * factor_of(q_scale) * factor_of(k_scale);
    return softcap != 0 ? softcap * tanhf(sum / softcap) : sum;
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const int token = block_index().x / heads;
    const int head = block_index().x % heads;
    const int lane = thread_index();
    const int n = sequence_of(token);
    const int length = n < sequences ? kv_lengths(n) : 0;
    if (length == 0) {
      for (int i = lane; zeroes_pad_rows && i < size; i += threads) out.store(0, token, head, i);
      if (zeroes_pad_rows && lse && lane == 0) lse.store(0, head, token);
      return;
    }
    for (int i = lane; i < size; i += threads) {
      shared.query[i] = q.at(q.view.offset(token, head), q.view.strides[2], i);
      shared.sums[i] = 0;
    }
    const int position = length - cu_seqlens(n + 1) + token;
    const int end = is_causal ? position + 1 : length;
    float top = sinks ? sinks(head) : -INFINITY;
    float total = sinks ? 1 : 0;
    for (int first = window > 0 ? larger(position - window + 1, 0) : 0; first < end; first += threads) {
      const int count = smaller(end - first, threads);
      sync_block();
      if (lane < count) shared.scores[lane] = score(shared, n, head / ratio, first + lane);
      sync_block();
      const float earlier = top;
      for (int j = 0; j < count; ++j) top = larger(top, shared.scores[j]);
      if (lane < count) shared.weights[lane] = fast_exp(shared.scores[lane] - top);
      sync_block();
      const float kept = earlier == top ? 1 : fast_exp(earlier - top);
      float weights = 0;
      for (int j = 0; j < count; ++j) weights += shared.weights[j];
      total = multiply_add(total, kept, weights);
      for (int i = lane; i < size; i += threads) {
        float sum = 0;
        for (int j = 0; j < count; ++j)
          sum += shared.weights[j] * v_cache.at(shared.values[j], v_cache.view.strides[3], i);
        shared.sums[i] = multiply_add(shared.sums[i], kept, sum);
      }
    }
    for (int i = lane; i < size; i += threads) out.store(shared.sums[i] / total * factor_of(v_scale), token, head, i);
    if (lse && lane == 0) lse.store((top + fast_log(total)) / unit, head, token);
  }
};

void launch_attention(const Launch& call) {
  if (extent(call, "q", 2) > Attention::largest_size) throw Decline("heads have 576 channels at most");
  const auto view = [&](const char* operand) { return View(call.find(operand)); };
  const int heads = extent(call, "q", 1);
  launch(call.stream, {extent(call, "q", 0) * heads},
         Attention{.q = Coded(&call["q"]),
                   .k_cache = Coded(&call["k_cache"]),
                   .v_cache = Coded(&call["v_cache"]),
                   .q_scale = view("q_scale"),
                   .k_scale = view("k_scale"),
                   .v_scale = view("v_scale"),
                   .sinks = view("sinks"),
                   .out = view("out"),
                   .lse = view("lse"),
                   .cu_seqlens = Integers<int>(&call["cu_seqlens"]),
                   .kv_lengths = Integers<int>(&call["kv_lengths"]),
                   .block_table = Integers<int>(&call["block_table"]),
                   .sequences = extent(call, "kv_lengths", 0),
                   .heads = heads,
                   .ratio = heads / extent(call, "k_cache", 2),
                   .size = extent(call, "q", 2),
                   .page_size = extent(call, "k_cache", 1),
                   .window = static_cast<int>(call.integer("window")),
                   .scale = static_cast<float>(call.real("scale")),
                   .softcap = static_cast<float>(call.real("softcap")),
                   .unit = lse_unit(call),
                   .is_causal = call.word("causal") == "1",
                   .zeroes_pad_rows = call.word("pad_rows") == "zero"});
}

// A block takes one head of one token.
struct Merge {
  static constexpr int threads = 32;

  View outs, lses, out, lse;
  int parts, heads, size;
  float unit;

  RADIANCE_DEVICE void operator()() const {
    const int token = block_index().x / heads;
    const int head = block_index().x % heads;
    const auto is_empty = [&](int part) { return fabsf(lses(part, head, token)) == INFINITY; };
    float top = -INFINITY;
    for (int part = 0; part < parts; ++part) top = is_empty(part) ? top : fmaxf(top, lses(part, head, token));
    const auto weight = [&](int part) { return fast_exp((lses(part, head, token) - top) * unit); };
    float total = 0;
    for (int part = 0; part < parts; ++part) total += is_empty(part) ? 0 : weight(part);
    for (int i = thread_index(); i < size; i += threads) {
      float sum = 0;
      for (int part = 0; part < parts; ++part)
        sum = is_empty(part) ? sum : multiply_add(weight(part) / total, outs(part, token, head, i), sum);
      out.store(sum, token, head, i);
    }
    if (lse && thread_index() == 0) lse.store(top + fast_log(total) / unit, head, token);
  }
};

void launch_merge(const Launch& call) {
  launch(call.stream, {extent(call, "out", 0) * extent(call, "out", 1)},
         Merge{View(call["outs"]), View(call["lses"]), View(call["out"]), View(call.find("lse")),
               extent(call, "outs", 0), extent(call, "out", 1), extent(call, "out", 2), lse_unit(call)});
}

}  // namespace

void add_attention(std::vector<Kernel>& kernels) {
  const auto add = [&](const char* op, void (*function)(const Launch&), std::vector<std::string> laws) {
    kernels.push_back({.name = op, .op = op, .launch = function, .recipe = "plain", .laws = std::move(laws)});
  };
  add("kv_cache_write", launch_write, {law::rerun, law::graph, law::layout});
  add("paged_attention", launch_attention, law::all());
  add("merge_attention_states", launch_merge, unsplit_laws());
}

}  // namespace radiance::kernels
