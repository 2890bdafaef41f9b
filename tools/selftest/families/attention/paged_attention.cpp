#include <bit>
#include <numbers>

#include "../../subjects/op_file.hpp"

namespace radiance::selftest {
namespace {

enum class Weights : std::uint8_t { in_f32, as_q, truncated_f16, as_cache };

struct Knobs {
  Math math;
  Index tile = 64;
  Index splits = 1;
  Weights weights = Weights::in_f32;
  bool sums_rounded_weights = false;
  bool narrows_factors = false;  ///< The scaled queries, keys and values.
  bool starts_from_sink = false;
  bool narrows_splits = false;
  bool is_eager = false;  ///< Rounds each step of a score, and the weights after it has divided them.
  // Faults.
  Index keys_ahead = 0;
  Index keys_behind = 0;
  Index loses_key_from = 0;  ///< Past this many keys, the first of the second half is lost.
  Index block_mask = -1;
  bool narrows_sums = false;
  bool subtracts_maximum = true;
  bool caps_by_quotient = false;
  bool sinks_each_split = false;
  bool reads_whole_pages = false;
  bool interleaves_heads = false;
  bool masks_page_row = false;
};

struct Partial {
  float top = -HUGE_VALF;
  float total = 0;
  std::vector<float> sums;

  void raise(float level, const Math& math) {
    if (!(level > top)) return;
    const float kept = math.exp(std::exchange(top, level) - level);
    total *= kept;
    for (float& sum : sums) sum *= kept;
  }
  void add_sink(float sink, const Math& math) {
    raise(sink, math);
    total += math.exp(sink - top);
  }
};

// One sequence and KV head.
class Attention {
 public:
  Attention(const Host& host, const Knobs& knobs, Index sequence, Index head, Span keys)
      : host_(host), knobs_(knobs), first_(keys.begin), narrow_(host["out"].format()) {
    const View table = host["block_table"], k = host["k_cache"], v = host["v_cache"];
    const Index page = k.size(1);
    for (Index key = keys.begin; key < (knobs.reads_whole_pages ? round_up(keys.end(), page) : keys.end()); ++key) {
      const View::Place place{table.integer(sequence, key / page) & knobs.block_mask,
                              knobs.masks_page_row ? key & (page - 1) : key % page, head};
      keys_.push_back(scaled(k.row(place), k_scale_));
      values_.push_back(scaled(v.row(place), v_scale_));
    }
  }

  /// Returns the lse.
  float attend(Index token, Index head, Span seen) const {
    const std::vector<float> query = scaled(host_["q"].row({token, head}), q_scale_ * (knobs_.is_eager ? 1 : scale_));
    const float sink = host_.has("sinks") ? host_["sinks"](head) : -HUGE_VALF;
    const Index share = round_up(ceil_div(seen.count, knobs_.splits), knobs_.tile);
    Partial whole{.sums = std::vector<float>(query.size())};
    for (Index first = seen.begin; first < seen.end(); first += share) {
      Partial part = over(query, {first, std::min(share, seen.end() - first)}, seen, sink);
      if (knobs_.sinks_each_split && first > seen.begin) part.add_sink(sink, knobs_.math);
      whole.raise(part.top, knobs_.math);
      const float weight = knobs_.math.exp(part.top - whole.top) * part.total;
      whole.total += weight;
      for (std::size_t i = 0; i < query.size(); ++i)
        whole.sums[i] += weight * host_.narrowed_if(knobs_.narrows_splits, part.sums[i] / part.total, narrow_);
    }
    whole.add_sink(sink, knobs_.math);
    for (float& sum : whole.sums) sum /= whole.total;
    for (std::size_t key = seen.end() - first_; knobs_.reads_whole_pages && key < values_.size(); ++key)
      whole.sums[0] += 0 * values_[key][0];
    host_["out"].set_row({token, head}, whole.sums);
    return whole.top + std::log(whole.total);
  }

 private:
  float factor(const char* name) const { return host_.has(name) ? host_[name]() : 1; }

  std::vector<float> scaled(std::vector<float> row, float by) const {
    for (float& value : row) value = host_.narrowed_if(knobs_.narrows_factors, value * by, narrow_);
    return row;
  }

  float score(const std::vector<float>& query, Index key) const {
    const auto step = [&](float value) { return host_.narrowed_if(knobs_.is_eager, value, narrow_); };
    float value = step(in_lanes({query.data(), keys_[key - first_].data(), std::ssize(query)}, 0));
    if (knobs_.is_eager) value = step(value * scale_);
    if (cap_ == 0) return value;
    const float power = knobs_.math.exp(2 * value / cap_);
    return step(cap_ * step(knobs_.caps_by_quotient ? (power - 1) / (power + 1) : std::tanh(step(value / cap_))));
  }

  float rounded(float weight) const {
    if (knobs_.weights == Weights::in_f32) return weight;
    if (knobs_.weights == Weights::truncated_f16 && narrow_ == Format::bf16)
      return narrowed(weight * 1024, Format::f16, Rounding::toward_zero) / 1024;
    const Format format = knobs_.weights == Weights::as_cache ? cache_format_ : q_format_;
    return info(format).bytes == 1 ? static_cast<float>(round_to(format, weight * 128) / 128)
                                   : narrowed(weight, format);
  }

  Partial over(const std::vector<float>& query, Span keys, Span seen, float sink) const {
    const bool loses_key = knobs_.loses_key_from > 0 && seen.count > knobs_.loses_key_from;
    const Index tile = knobs_.is_eager ? keys.count : knobs_.tile;
    Partial part{.top = knobs_.subtracts_maximum ? -HUGE_VALF : 0, .sums = std::vector<float>(query.size())};
    for (Index first = keys.begin; first < keys.end(); first += tile) {
      std::vector<float> weights;
      for (Index key = first; key < std::min(first + tile, keys.end()); ++key)
        weights.push_back(loses_key && key == seen.begin + seen.count / 2 ? -HUGE_VALF : score(query, key));
      if (knobs_.subtracts_maximum) part.raise(std::ranges::max(weights), knobs_.math);
      if (knobs_.is_eager || knobs_.starts_from_sink) part.raise(sink, knobs_.math);
      float total = 0;
      for (float& weight : weights) {
        weight = knobs_.math.exp(weight - part.top);
        total += knobs_.sums_rounded_weights ? rounded(weight) : weight;
      }
      part.total += total;
      for (std::size_t j = 0; j < weights.size(); ++j) {
        const float weight = knobs_.is_eager ? narrowed(weights[j] / total, narrow_) * total : rounded(weights[j]);
        const float* const value = values_[first - first_ + j].data();
        for (std::size_t i = 0; i < query.size(); ++i) part.sums[i] += weight * value[i];
      }
      for (float& sum : part.sums) sum = host_.narrowed_if(knobs_.narrows_sums, sum, narrow_);
    }
    // The sink has taken every weight.
    if (part.total == 0) part.total = 0x1p-126F;
    return part;
  }

  const Host& host_;
  const Knobs& knobs_;
  Index first_;
  Format narrow_;
  Format q_format_ = host_["q"].format(), cache_format_ = host_["k_cache"].format();
  float q_scale_ = factor("q_scale"), k_scale_ = factor("k_scale"), v_scale_ = factor("v_scale");
  float scale_ = host_.real("scale"), cap_ = host_.real("softcap");
  std::vector<std::vector<float>> keys_, values_;
};

void attend(const Host& host, const Knobs& knobs) {
  const View bounds = host["cu_seqlens"], lengths = host["kv_lengths"], out = host["out"];
  const Index heads = out.size(1), kv_heads = host["k_cache"].size(2);
  const Index window = host.integer("window") > 0 ? host.integer("window") + knobs.keys_behind : Index{1} << 40;
  const bool is_causal = host.word("causal") == "1";
  const auto store_lse = [&](Index head, Index token, float value) {
    if (host.has("lse"))
      host["lse"].set({head, token}, value * (host.word("lse_base") == "2" ? std::numbers::log2e : 1));
  };
  for (Index n = 0; n <= lengths.size(0); ++n) {
    const Index begin = bounds.integer(n), end = n < lengths.size(0) ? bounds.integer(n + 1) : out.size(0);
    const Index length = n < lengths.size(0) ? lengths.integer(n) : 0;
    for (Index row = begin * heads; length == 0 && host.word("pad_rows") == "zero" && row < end * heads; ++row) {
      out.set_row({row / heads, row % heads}, std::vector<float>(out.size(2)));
      store_lse(row % heads, row / heads, 0);
    }
    const auto seen_by = [&](Index token) {
      const Index position = length - end + token;
      const Index first = std::max<Index>(position - window + 1, 0);
      const Index last = is_causal ? std::min(position + knobs.keys_ahead, length - 1) : length - 1;
      return Span{first, last + 1 - first};
    };
    for (Index kv_head = 0; length > 0 && begin < end && kv_head < kv_heads; ++kv_head) {
      const Attention attention(host, knobs, n, kv_head, {seen_by(begin).begin, length - seen_by(begin).begin});
      for (Index head = 0; head < heads; ++head) {
        if ((knobs.interleaves_heads ? head % kv_heads : head / (heads / kv_heads)) != kv_head) continue;
        for (Index token = begin; token < end; ++token)
          store_lse(head, token, attention.attend(token, head, seen_by(token)));
      }
    }
  }
}

}  // namespace

namespace files {

void paged_attention(OpFile& file) {
  const Variants<Knobs> op(file, attend);
  const Knobs flash_infer{
      .math = fast_math(), .tile = 16, .splits = 4, .weights = Weights::as_q, .narrows_splits = true};
  op.legal(
      "vllm",
      {.math = fast_math(), .tile = 32, .weights = Weights::as_q, .narrows_factors = true, .starts_from_sink = true});
  op.legal("flashinfer", flash_infer);
  op.legal("gfx1201", {.tile = 16, .splits = 3, .weights = Weights::truncated_f16}, {.rounding = Rounding::ties_away});
  const Knobs rounded_denominator{.weights = Weights::as_q, .sums_rounded_weights = true};
  op.legal("rounded-denominator", rounded_denominator);
  op.legal("eager", {.is_eager = true}).kernel.serves = {{"q_dtype", {"dtype"}}, {"cache_dtype", {"dtype"}}};

  op.fault(Kind::mask, "sees-the-next-token", {.keys_ahead = 1});
  op.fault(Kind::mask, "window-one-too-long", {.keys_behind = 1});
  op.fault(Kind::mask, "window-one-too-short", {.keys_behind = -1});
  op.fault(Kind::split, "key-lost-between-splits", {.loses_key_from = 512});
  op.fault(Kind::split, "sink-in-every-split", {.tile = 16, .splits = 4, .sinks_each_split = true});
  op.fault(Kind::precision, "16-bit-accumulator", {.tile = 1, .narrows_sums = true});
  op.fault(Kind::precision, "weights-in-the-caches-format", {.weights = Weights::as_cache});
  op.fault(Kind::range, "softmax-without-maximum", {.subtracts_maximum = false});
  op.fault(Kind::range, "softcap-overflows", {.caps_by_quotient = true});
  op.fault(Kind::nanmask, "page-tail-times-zero", {.reads_whole_pages = true});
  op.fault(Kind::layout, "kv-heads-interleaved", {.interleaves_heads = true});
  op.fault(Kind::layout, "cache-assumed-dense", {}, {.launcher = [](Launch& l) { assume_dense(l, "v_cache"); }});
  op.fault(Kind::tail, "page-size-a-power-of-two", {.masks_page_row = true});
  op.fault(Kind::offset32, "block-ids-in-16-bits", {.block_mask = 0xFFFF});
  op.fault(Kind::offset32, "offsets-in-u32-bytes", {}, {.address = bytes_in_u32});
  op.fault(Kind::scale, "v-scale-ignored", {}, {.launcher = [](Launch& l) { l.operands.erase("v_scale"); }});
  op.fault(Kind::scale, "scale-2-percent-off", {},
           {.launcher = [](Launch& l) { set_param(l, "scale", 1.02 * l.real("scale")); }});
  op.fault(Kind::contract, "lse-always-natural", {}, {.launcher = [](Launch& l) { l.params["lse_base"] = "e"; }});
  op.fault(Kind::padrow, "pad-rows-never-zeroed", {}, {.launcher = [](Launch& l) { l.params["pad_rows"] = "free"; }});

  op.step("narrow-denominator", rounded_denominator, {.keys_ahead = 1}).narrowing = {{"lse", {"yes"}}};
  // This widens a bound that has room already.
  op.step("narrow-splits", flash_infer, {.keys_ahead = 1}).is_needed = false;
  StepTrial& eager = op.step("narrow-scores", {.is_eager = true}, {.is_eager = true, .keys_ahead = 1});
  eager.narrowing = {{"q_dtype", {"dtype"}}, {"cache_dtype", {"dtype"}}};
}

}  // namespace files
}  // namespace radiance::selftest
