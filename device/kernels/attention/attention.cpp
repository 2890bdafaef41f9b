// Attention, which is a plain subject for the oracle and not tuned, and the merge of its parts.
#include "../codes.hpp"
#include "../rows.hpp"
#include "radiance/core/error.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

float lse_unit(const Launch& call) { return call.word("lse_base") == "2" ? 0.693147181F : 1; }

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

// The source of a row kernel, whose rows are the heads of each token. It stores the lse too.
struct Merged {
  static constexpr int resident_blocks = 8;

  RowView first_part;
  Index part_stride;
  View lses, lse;
  int parts;
  float unit;

  template <class T>
  RADIANCE_DEVICE auto open(const RowPlace& place) const {
    const int token = place.row;
    const int head = block_index().y;
    const int live_parts = place.first < place.end ? parts : 0;
    const Run row = first_part[token];
    // Each loop over the parts would wait for one after the other.
    for (int part = 0; part < live_parts; ++part) {
      prefetch(lses.at<float>(part, head, token));
      for (int channel = place.first; channel < place.end; channel += place.step)
        (row + part * part_stride).from<T>(channel).template prefetch<T>();
    }
    // An empty part has an infinity of either sign.
    const auto logarithm = [first = lses.at<float>(0, head, token), step = lses.strides[0]](int part) {
      const float given = first[part * step];
      return given == INFINITY ? -INFINITY : given;
    };
    float top = -INFINITY;
    for (int part = 0; part < live_parts; ++part) top = fmaxf(top, logarithm(part));
    const auto weight = [this, top](float own) { return own == -INFINITY ? 0 : fast_exp((own - top) * unit); };
    float total = 0;
    for (int part = 0; part < live_parts; ++part) total += weight(logarithm(part));
    if (lse && place.first == 0 && place.end > 0) lse.store(top + fast_log(total) / unit, head, token);
    return [=, this](int channel) {
      Eight sums{};
      for (int part = 0; part < parts; ++part) {
        const float own = logarithm(part);
        if (own == -INFINITY) continue;
        const Eight values = load_eight<T>(row + part * part_stride, channel);
        const float share = fast_divide(weight(own), total);
        RADIANCE_UNROLL
        for (int i = 0; i < pack_width; ++i) sums[i] = multiply_add(share, values[i], sums[i]);
      }
      return sums;
    };
  }
};

void launch_merge(const Launch& call) {
  if (call["lses"].format != Format::f32) throw Decline("lses must be f32");
  const Tensor& outs = call["outs"];
  const Tensor first_part = outs.select(0, 0);
  launch_rows(call, call["out"], {"outs", "out"},
              Merged{RowView(&first_part), outs.strides[0], View(call["lses"]), View(call.find("lse")),
                     extent(call, "outs", 0), lse_unit(call)},
              Stored{RowView(&call["out"])});
}

}  // namespace

void add_attention(std::vector<Kernel>& kernels) {
  const auto add = [&](const char* op, void (*function)(const Launch&), std::vector<std::string> laws) {
    kernels.push_back({.name = op, .op = op, .launch = function, .recipe = "plain", .laws = std::move(laws)});
  };
  add("paged_attention", launch_attention, law::all());
  add("merge_attention_states", launch_merge, unsplit_laws());
}

}  // namespace radiance::kernels
