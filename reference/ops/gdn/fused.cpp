// Launches that fuse several stages. Their references compose the stages' own.
#include "../conv/conv.hpp"
#include "fills.hpp"
#include "gdn.hpp"
#include "radiance/reference/elementwise.hpp"

namespace radiance::ops {
namespace {

constexpr const char* in_transformers = "narrow-conv+narrow-before-activation+narrow-beta";

// The convolution over channels that hold q, then k, then v, each head by head.
struct Projection {
  Heads heads;
  Conv conv;

  static Projection declare(OpBuilder& op, const StatefulBatch& batch, Operand slot) {
    const Heads heads = Heads::declare(op);
    const auto values = [=](const Sizes& s) { return s[heads.value_heads] * s[heads.value_size]; };
    const Axis channels =
        op.derived("channels", "channel", "2 * key_heads * key_size + value_heads * value_size",
                   [=](const Sizes& s) { return 2 * s[heads.key_heads] * s[heads.key_size] + values(s); });
    op->axes[heads.key_heads.id].infer = [=](const Sizes& s) {
      return (s[channels] - values(s)) / (2 * s[heads.key_size]);
    };
    op->axes[channels.id].parts = {
        {heads.key_heads, heads.key_size}, {heads.key_heads, heads.key_size}, {heads.value_heads, heads.value_size}};
    const Conv conv = Conv::declare(op, batch, slot, channels);
    op[conv.x].fill = op[conv.state].fill = fills::moderate();
    op.step({"narrow-conv", "the convolution's output is rounded to the format of x, as between separate launches"});
    return {heads, conv};
  }

  auto activation(const Frame& f, const Conv::Filter& filter) const {
    return [&](const auto& window, const auto& weights, const auto& offsets) {
      return f.narrow_if("narrow-conv", silu(filter.sums(window, weights, offsets)), f.format(conv.x));
    };
  }
  Balls activated(const Frame& f, Index n, Span tokens, Span channels) const {
    const Conv::Filter filter = conv.filter(f, channels);
    return activation(f, filter)(conv.window(f, n, tokens, channels), filter.weights, filter.offsets);
  }
  Balls q(const Frame& f, Index n, Span tokens, Index head) const {
    return activated(f, n, tokens, {head * f[heads.key_size], f[heads.key_size]});
  }
  Balls k(const Frame& f, Index n, Span tokens, Index head) const { return q(f, n, tokens, f[heads.key_heads] + head); }
  Span value_channels(const Frame& f, Index head) const {
    return {2 * f[heads.key_heads] * f[heads.key_size] + head * f[heads.value_size], f[heads.value_size]};
  }
  Balls v(const Frame& f, Index n, Span tokens, Index head) const {
    return activated(f, n, tokens, value_channels(f, head));
  }
  void expect_v(Frame& f, Operand v, Index n, Span tokens, Index head) const {
    const Conv::Filter filter = conv.filter(f, value_channels(f, head));
    expect_elementwise(f, v(tokens, head, all), activation(f, filter), conv.window(f, n, tokens, filter.channels),
                       shared(filter.weights), shared(filter.offsets));
  }
};

void declare_preset(OpBuilder& op, const Settings& more) {
  op->preset = [declared = op.declared(), more](const Model& model, Index tokens) {
    Settings settings = more;
    settings.merge(Gates::preset(model));
    settings.merge(Conv::preset(model));
    settings.emplace("lengths", std::to_string(tokens));
    return head_preset(declared, model, settings);
  };
}

}  // namespace

Op gdn_conv_prep() {
  OpBuilder op("gdn_conv_prep", "Everything between the projections and the chunked delta rule, in one launch.",
               "(q, k, v) = causal_conv1d_prefill(x) with silu, split by channel;  q and k through l2norm\n"
               "(g, beta) = gdn_gating(a, b);  g through gdn_cumsum");
  const StatefulBatch batch = declare_prefill_batch(op, chunk_tokens);
  const Projection projection = Projection::declare(op, batch, batch.slot);
  const Heads& heads = projection.heads;
  const Gates gates = Gates::declare(op, batch.tokens, heads.value_heads);
  const Operand q = op.output("q", "Unit queries", {batch.tokens, heads.key_heads, heads.key_size}, "dtype");
  const Operand k = op.output("k", "Unit keys", {batch.tokens, heads.key_heads, heads.key_size}, "dtype");
  const Operand v = op.output("v", "Values", {batch.tokens, heads.value_heads, heads.value_size}, "dtype");
  const Operand g =
      op.output("g", "The log decay, summed within each chunk of 64", {batch.tokens, heads.value_heads}, "f32");
  const Operand beta = op.output("beta", "The write strength", {batch.tokens, heads.value_heads}, "f32");
  const Param eps = declare_fused_eps(op);
  op->recipes = {"narrow-conv", "narrow-conv+round-products", "narrow-conv+cast-to-state+round-products", "plain",
                 in_transformers};
  declare_preset(op, {});
  return op.reference([=](Frame& frame) {
    const std::vector<Stretch> chunks = stretches(frame, chunk_tokens);
    const Index key_heads = frame[heads.key_heads];
    frame.parallel(std::ssize(chunks) * key_heads, [&](Frame& f, Index task) {
      const Index n = chunks[task / key_heads].sequence;
      const Span tokens = chunks[task / key_heads].tokens;
      const Index head = task % key_heads;
      f.expect(q(tokens, head, all), l2_normalized(projection.q(f, n, tokens, head), f.real(eps)));
      f.expect(k(tokens, head, all), l2_normalized(projection.k(f, n, tokens, head), f.real(eps)));
      for (Index i = 0; i < f[heads.ratio]; ++i) projection.expect_v(f, v, n, tokens, head * f[heads.ratio] + i);
      if (head > 0) return;
      f.expect(g(tokens, all), running_sums(gates.g(f, tokens, all)));
      f.expect(beta(tokens, all), gates.beta(f, tokens, all));
    });
    projection.conv.expect_states(frame, false);
  });
}

Op gdn_fused_update() {
  OpBuilder op("gdn_fused_update", "A whole decode step of the layer's core, in one launch.",
               "(q, k, v) = causal_conv1d_update(x) with silu, split by channel\nout = gdn_decode(q, k, v, a, b)");
  const StatefulBatch batch = declare_decode_batch(op, true);
  const Projection projection = Projection::declare(op, batch, declare_slots(op, batch, {"conv_slot"}));
  const Decode decode = Decode::declare(op, batch, projection.heads);
  const Operand num_accepted = op->find_operand("num_accepted").value();
  // The layer always normalises here: keys straight out of a convolution would make the recurrence diverge.
  op->params[decode.l2norm.id] = {
      .name = "l2norm", .doc = "q and k are always normalised", .values = {"1"}, .synonyms = {{"true", "1"}}};
  op->recipes = {"narrow-conv",
                 "narrow-conv+round-products",
                 "narrow-conv+round-products+narrow-beta",
                 "narrow-conv+cast-to-state+round-products",
                 "narrow-conv+narrow-beta",
                 "plain",
                 in_transformers};
  declare_preset(op, {*decode_step.begin(), {"state_dtype", "f32"}, {"scale", "auto"}});
  return op.reference([=](Frame& frame) {
    decode.expect(frame, [&](const Frame& f, Index n, Index head) {
      const Span tokens = f.sequences()[n].tokens;
      const Index key_head = head / f[projection.heads.ratio];
      return HeadInputs{projection.q(f, n, tokens, key_head), projection.k(f, n, tokens, key_head),
                        projection.v(f, n, tokens, head)};
    });
    projection.conv.expect_states(frame, frame.has(num_accepted));
  });
}

}  // namespace radiance::ops
