#include <algorithm>
#include <cmath>
#include <numbers>

#include "../common.hpp"
#include "fills.hpp"

namespace radiance::ops {
namespace {

bool is_zero(const Tensor& rows) {
  if (rows.value({0, 0, 0}) != 0) return false;
  for (Index row = 0; row < rows.shape[0]; ++row) {
    if (std::ranges::any_of(rows.select(0, row).values(), [](double value) { return value != 0; })) return false;
  }
  return true;
}

struct Attention {
  PagedKeys paged;
  Operand q, k_cache, v_cache, q_scale, k_scale, v_scale, sinks, out, lse;
  Param scale, softcap, lse_base;

  // A kernel may round each factor of a product to 16 bits once it has scaled it.
  Expression scaled(Equations& e, Expression values, Operand factor) const {
    return e.frame.has(factor) ? may_round(values * reshape(e[factor], {}), e.frame.format(out)) : values;
  }

  // Of each key of the longest sequence: its entry of the block table, then its row of that page.
  Expression places_of_keys(Equations& e) const {
    const std::vector<double> lengths = e.frame.input(paged.kv_lengths).values();
    Index longest = 0;
    for (std::size_t n = 0; n < e.frame.sequences().size(); ++n)
      longest = std::max(longest, e.frame.sequences()[n].live() ? static_cast<Index>(lengths[n]) : 0);
    const Tensor& list = e.graph.constants["places"] = Tensor::allocate(Format::i32, {2, longest, 1, 1});
    auto* const places = reinterpret_cast<std::int32_t*>(list.data);
    const auto size = static_cast<std::int32_t>(e.frame[paged.page_size]);
    for (std::int32_t key = 0; key < longest; ++key)
      std::tie(places[key], places[longest + key]) = std::pair(key / size, key % size);
    return operand(e.graph, Kind::input, "places", list.format, list.shape);
  }

  // The page and the row of some keys of a sequence.
  std::vector<Expression> locate(Equations& e, Expression places, Index sequence, Span keys) const {
    const Expression own = slice(places, 1, keys.begin, keys.count);
    const auto part = [&](Index i) { return reshape(slice(own, 0, i, 1), {-1, 1, 1, 1}); };
    return {gather(reshape(slice(e[paged.block_table], 0, sequence, 1), {-1, 1, 1, 1}), {0}, {part(0)}), part(1)};
  }

  // [heads, keys, channels]
  static Expression fetch(Equations& e, Operand cache, const std::vector<Expression>& where) {
    const Expression rows = gather(e[cache], {0, 1}, where);
    return move_axis(reshape(rows, {rows.extent(0), rows.extent(2), rows.extent(3)}), 0, 1);
  }

  // [heads, tokens, ratio, keys], and one more key for the sink.
  Expression scores(Equations& e, const std::vector<Expression>& where, Span tokens, Expression keys,
                    Index length) const {
    const Frame& f = e.frame;
    const auto [heads, size] = std::pair(f.input(k_cache).shape[2], f.input(k_cache).shape[3]);
    const auto narrow = [&](Expression x) { return e.narrow_if("narrow-scores", x, f.format(out)); };
    const Expression own =
        move_axis(reshape(slice(e[q], 0, tokens.begin, tokens.count), {tokens.count, heads, -1, size}), 0, 1);
    const Expression queries = scaled(e, reshape(own, {heads, -1, size}), q_scale);
    const Expression seen = transpose(scaled(e, fetch(e, k_cache, where), k_scale));
    // A fused kernel may fold the scale into the queries. Eager attention rounds before the scale and after it.
    Expression s = f.uses("narrow-scores") ? narrow(narrow(product(queries, seen)) * f.real(scale))
                                           : product(may_round(queries * f.real(scale), f.format(out)), seen);
    s = reshape(s, {heads, tokens.count, -1, keys.extent(0)});
    if (const double cap = f.real(softcap); cap != 0) s = narrow(narrow(tanh(narrow(s / cap))) * cap);
    const Expression last = reshape(e.positions(tokens.count) + s.integer(length - tokens.count), {-1, 1, 1});
    if (f.word(paged.causal) == "1" && tokens.count > 1) s = select(keys <= last, s, s.real(-HUGE_VAL));
    if (const auto window = static_cast<Index>(f.real(paged.window)); window > 0)
      s = select(last - s.integer(window) < keys, s, s.real(-HUGE_VAL));
    return f.has(sinks)
               ? concatenate({s, expand(reshape(e[sinks], {heads, 1, -1, 1}), {heads, tokens.count, s.extent(2), 1})},
                             -1)
               : s;
  }

  // A kernel rounds the weights before it divides them, when the largest, which may be the sink's, is 1 or more. In
  // e4m3 that keeps many from underflowing. Beside a sink, equal scores have the same such weight in every row, and all
  // round alike.
  Expression narrowed(const Frame& f, Expression weights) const {
    const bool is_fp8 = domain_of(f.format(q)) == Domain::code;
    if (!is_fp8 && (!f.has(sinks) || f.uses("narrow-scores"))) return may_round(weights, f.format(out));
    const Expression largest = shift_of(weights, -1);
    return may_round(weights / largest, f.format(is_fp8 ? q : out)) * largest;
  }

  // A split that rounds its output moves each of its terms by the same share. So wherever the splits lie, they err by
  // no more than a rounding of each key's own. The weights' roundings cannot stand in for that: equal weights round
  // alike, which leaves no error where the splits cancel.
  Expression in_splits(Equations& e, Expression weights) const {
    if (!e.frame.uses("narrow-splits")) return weights;
    const auto keys = static_cast<double>(weights.extent(-1));
    const Expression sizes = (e.positions(weights.extent(-1)) + (keys + 0.5)) / keys;
    return weights * (may_round(sizes, e.frame.format(out)) / sizes);
  }

  // Queries of zeros weigh all their keys alike, so the weights round alike, and values that cancel still do. That
  // keeps one key visible among any number. The result is [heads, tokens or 1, 1, channels].
  Expression plain_sums(Equations& e, Expression values, Index tokens) const {
    const Index rows = e.frame.word(paged.causal) == "1" ? tokens : 1;
    const auto seen = [&](Expression prefixes) { return slice(prefixes, 1, values.extent(1) - rows, rows); };
    const Expression prefixes = along(Kind::running_sum, values, 1);
    Expression sums = seen(prefixes);
    if (e.frame.uses("narrow-splits")) {
      // Up to 128 splits round their own sums. None exceeds twice the largest prefix, and beyond the total their
      // squares add up to about those of the values. `noise` is a sum of 128 such roundings, of numbers whose squares
      // add up to 1.
      const Expression sizes = (e.positions(128) + 128.5) / 2217;
      const Expression noise = sum(may_round(sizes, e.frame.format(out)) - sizes);
      const Expression norms = elementwise(Kind::sqrt, {seen(along(Kind::running_sum, values * values, 1))});
      sums = sums + noise * minimum(norms, max(abs(prefixes), 1) * (2 * std::sqrt(128)));
    }
    return reshape(sums, {values.extent(0), rows, 1, -1});
  }

  // Rounded queries move a large score too far for its exp to keep a bound. Only there, the same number is taken as the
  // largest score less the log of its weight, in which most of that error cancels.
  Expression log_denominator(const Frame& f, Expression s) const {
    const Expression weights = softmax(s);
    Expression direct = log_sum_exp(s);
    Expression from_largest = max(s) - log(max(weights));
    if (f.uses("narrow-denominator")) {
      const Expression shift = shift_of(s, -1);
      const Expression largest = shift_of(weights, -1);
      direct = log(sum(may_round(exp(s - shift), f.format(q)))) + shift;
      from_largest = from_largest + log(sum(may_round(weights / largest, f.format(q))) * largest);
    }
    // What has no bound may be a NaN.
    return select(exactly(elementwise(Kind::is_nan, {direct})), from_largest, direct);
  }

  // In bands of queries, most of what a causal mask hides is never computed.
  void expect(Equations& e, Expression places, Index sequence) const {
    const Span tokens = e.frame.sequences()[sequence].tokens;
    const auto length = static_cast<Index>(e.frame.input(paged.kv_lengths).value({sequence}));
    const Index band = e.frame.word(paged.causal) == "1" ? std::max<Index>(tokens.count / 16, 128) : tokens.count;
    for (Index i = 0; i * band < tokens.count; ++i) {
      const Span part = piece(i, band, tokens.count);
      expect(e, places, sequence, {tokens.begin + part.begin, part.count}, length - tokens.count + part.end());
    }
  }

  // The tokens are the last of `length`.
  void expect(Equations& e, Expression places, Index sequence, Span tokens, Index length) const {
    const Frame& f = e.frame;
    const auto window = static_cast<Index>(f.real(paged.window));
    const Index first = window > 0 ? std::max<Index>(length - tokens.count - window + 1, 0) : 0;
    const Expression keys = e.positions(length - first) + constant(e.graph, static_cast<double>(first), true);
    const std::vector<Expression> where = locate(e, places, sequence, {first, length - first});
    const Expression s = scores(e, where, tokens, keys, length);
    const Expression weights = slice(narrowed(f, softmax(s)), -1, 0, keys.extent(0));
    const Expression values = scaled(e, fetch(e, v_cache, where), v_scale);
    Expression sums = window == 0 && is_zero(f.input(q).slice(0, tokens.begin, tokens.count))
                          ? max(weights) * plain_sums(e, values, tokens.count)
                          : product(reshape(in_splits(e, weights), {s.extent(0), -1, keys.extent(0)}), values);
    if (f.uses("narrow-splits")) sums = may_round(sums, f.format(out));
    const auto by_token = [&](Expression x, Index size) {
      return reshape(move_axis(reshape(x, {s.extent(0), tokens.count, -1, size}), 0, 1), {tokens.count, -1, size});
    };
    e.expect(out, by_token(sums, sums.extent(-1)), {tokens.begin});
    if (f.call().output(lse) == nullptr) return;
    const Expression logs = log_denominator(f, s) * (f.word(lse_base) == "2" ? std::numbers::log2e : 1);
    e.expect(lse, transpose(reshape(by_token(logs, 1), {tokens.count, -1})), {0, tokens.begin});
  }
};

}  // namespace

Op paged_attention() {
  OpBuilder op("paged_attention", "Attention of new tokens over a paged cache: prefill, decode or both.",
               "query i of n is at p = kv_length - n + i, and sees the keys p - window < j <= p of head h / ratio\n"
               "s[j] = scale * (q_scale q) . (k_scale k[j]);  with a softcap, s = softcap * tanh(s / softcap)\n"
               "z = exp(sinks[h]) + sum of exp(s);  out = sum of exp(s[j]) / z * (v_scale v[j]);  lse = log z");
  declare_dtype(op, false);
  op.choice({"cache_dtype",
             "The format of both caches",
             {"dtype", "dtype", "dtype", "dtype", "dtype", "e4m3fn", "e4m3fn", "e4m3fn", "e4m3fnuz", "e5m2"}});
  op.choice({"q_dtype", "The format of q", {"dtype", "dtype", "dtype", "cache_dtype"}});
  attention_fills::declare_scores(op);
  const PackedBatch batch = declare_ragged(op, {.longest = 600, .edges = {16, 32, 64, 128, 256}, .extreme = 4200});
  const PagedKeys paged = declare_paged_cache(op, batch);
  const Axis head_size = attention_fills::declare_head_size(op);
  const Axis kv_heads = op.axis({.name = "kv_heads", .item = "head", .doc = "HKV", .max = 8, .edges = {1, 2}});
  const Axis ratio = op.axis(
      {.name = "ratio", .doc = "query heads per KV head", .max = 16, .edges = {1, 2, 4, 5, 6, 7, 8}, .on_edge = 0.7});
  const Axis heads =
      op.derived("query_heads", "head", "kv_heads * ratio", [=](const Sizes& s) { return s[kv_heads] * s[ratio]; });
  op->axes[ratio.id].infer = [=](const Sizes& s) { return s[heads] / s[kv_heads]; };
  const Axis one = op.constant("one", "entry", 1);

  Attention attention{paged};
  attention.q =
      op.input("q", "Queries", {batch.tokens, heads, head_size}, "q_dtype", fills::coded(attention_fills::query));
  const std::vector<Axis> cache{paged.blocks, paged.page_size, kv_heads, head_size};
  attention.k_cache = op.input("k_cache", "Keys, those of the new tokens included", cache, "cache_dtype",
                               fills::coded(attention_fills::key));
  attention.v_cache = op.input("v_cache", "Values", cache, "cache_dtype", fills::coded(attention_fills::value));
  op[attention.k_cache].permutes = op[attention.v_cache].permutes = true;
  attention.q_scale = attention_fills::declare_scale(op, "q_scale", one, {"q_dtype", {"cache_dtype"}});
  attention.k_scale =
      attention_fills::declare_scale(op, "k_scale", one, {"cache_dtype", {"e4m3fn", "e4m3fnuz", "e5m2"}});
  attention.v_scale =
      attention_fills::declare_scale(op, "v_scale", one, {"cache_dtype", {"e4m3fn", "e4m3fnuz", "e5m2"}});
  attention.sinks =
      op.optional(op.input("sinks", "A score for each head that has no value", {heads}, "f32", attention_fills::sink));
  attention.out = op.output("out", "The weighted values", {batch.tokens, heads, head_size}, "dtype");
  attention.lse = op.optional(op.output("lse", "The log of each softmax's denominator", {heads, batch.tokens}, "f32"));

  attention.scale =
      op.param({.name = "scale",
                .doc = "Multiplies each score. auto is 1 / sqrt(head_size)",
                .type = ParamType::real,
                .values = {"auto", "auto", "auto", "0.25", "0.1173"},
                .automatic = [=](const Sizes& s) { return 1 / std::sqrt(static_cast<double>(s[head_size])); }});
  attention.softcap =
      op.param({"softcap", "Bounds each score. 0 for none", ParamType::real, {"0", "0", "0", "0", "30", "2.5"}});
  attention.lse_base = attention_fills::declare_lse_base(op);
  op.step({"narrow-splits",
           "the outputs of splits of the keys are rounded to 16 bits before they are merged, as in FlashInfer"});
  op.step({"narrow-scores", "the scores are rounded to 16 bits after each step, as in eager attention"});
  op.step({"narrow-denominator", "lse is of the weights as rounded to the format of q, as in FlashInfer and libr4d",
           [lse = attention.lse](const Call& call) { return call.output(lse) != nullptr; }});
  op->recipes = {"plain", "narrow-denominator", "narrow-splits+narrow-denominator", "narrow-scores"};
  // A score costs as much as an element, however small the head.
  op->work = [=](const Sizes& s) { return s[batch.tokens] * s[paged.keys] * s[heads] * (s[head_size] + 16) / 16; };
  op->preset = [](const Model& model, Index tokens) {
    return pinned({{"head_size", model.at("attention_head_size")},
                   {"kv_heads", model.at("kv_heads")},
                   {"ratio", model.at("query_heads") / model.at("kv_heads")},
                   {"page_size", 16},
                   {"lengths", tokens}},
                  {{"cache_dtype", "dtype"},
                   {"q_dtype", "dtype"},
                   {"scale", "auto"},
                   {"causal", "1"},
                   {"window", "0"},
                   {"softcap", "0"},
                   {"sinks", "no"}});
  };
  return op.reference(equations([=](Equations& e, const Frame& f) {
    const Expression places = attention.places_of_keys(e);
    for (Index n = 0; n < std::ssize(f.sequences()); ++n) {
      if (f.sequences()[n].live()) attention.expect(e, places, n);
    }
  }));
}

}  // namespace radiance::ops
