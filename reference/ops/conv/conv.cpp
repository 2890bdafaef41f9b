#include "conv.hpp"

#include "radiance/reference/elementwise.hpp"

namespace radiance::ops {
namespace {

// vLLM casts x to the state's format first, and then multiplies in whatever format x and the weights share.
Format input_format(const Frame& f, const Conv& conv) {
  return f.format(f.uses("cast-to-state") ? conv.state : conv.x);
}

Op conv_op(OpBuilder& op, const StatefulBatch& batch) {
  const Axis channels = op.axis(
      {.name = "channels", .item = "channel", .doc = "D", .max = 16500, .edges = {8, 64, 256, 512, 1024, 2048}});
  const Conv conv = Conv::declare(op, batch, batch.slot, channels);
  const Operand out = op.output("out", "The activated sums", {batch.tokens, channels}, "dtype");
  op[conv.x].strides = Strides::any;
  const Param activation = op.param(
      {.name = "activation",
       .doc = "Applied to each sum",
       .values = {"silu", "none"},
       .synonyms = {
           {"swish", "silu"}, {"true", "silu"}, {"1", "silu"}, {"false", "none"}, {"0", "none"}, {"null", "none"}}});
  op->recipes = {"plain",
                 "round-products",
                 "cast-to-state",
                 "cast-to-state+round-products",
                 "narrow-before-activation",
                 "round-newest-product"};
  op->propagates_nan = true;
  const std::optional<Operand> num_accepted = op->find_operand("num_accepted");
  op->preset = [decodes = num_accepted.has_value()](const Model& model, Index tokens) {
    Settings settings = Conv::preset(model);
    settings.insert(
        {{"activation", "silu"}, {"lengths", decodes ? decode_step.at("lengths") : std::to_string(tokens)}});
    return pinned({{"channels", model.at("conv_channels")}}, settings);
  };
  return op.reference([=](Frame& frame) {
    constexpr Index tile_channels = 256;
    const std::vector<Stretch> parts = stretches(frame, 256);
    const Index tiles = ceil_div(frame[channels], tile_channels);
    frame.parallel(std::ssize(parts) * tiles, [&](Frame& f, Index task) {
      const Stretch& part = parts[task / tiles];
      const Span columns = piece(task % tiles, tile_channels, f[channels]);
      const Conv::Filter filter = conv.filter(f, columns);
      const bool activates = f.word(activation) == "silu";
      const auto formula = [&](const auto& window, const auto& weights, const auto& offsets) {
        auto y = filter.sums(window, weights, offsets);
        if (activates) y = silu(y);
        return input_format(f, conv) != f.format(out) ? f.narrow(y, input_format(f, conv)) : y;
      };
      // With a grain some sums may be exact, and short tiles find more of those.
      const Index tile_tokens = filter.weights.grain != 0 ? 16 : elementwise_region / tile_channels;
      for (Index i = 0; i * tile_tokens < part.tokens.count && !f.satisfied(); ++i) {
        const Span tokens = piece_of(part.tokens, i, tile_tokens);
        f.need_soon({out(tokens, columns)});
        if (tokens.end() < part.tokens.end()) f.need_soon({conv.x(piece_of(part.tokens, i + 1, tile_tokens), columns)});
        expect_elementwise(f, out(tokens, columns), formula, conv.window(f, part.sequence, tokens, columns),
                           shared(filter.weights), shared(filter.offsets));
      }
    });
    conv.expect_states(frame, num_accepted && frame.has(*num_accepted));
  });
}

}  // namespace

Conv Conv::declare(OpBuilder& op, const StatefulBatch& batch, Operand slot, Axis channels) {
  declare_dtype(op);
  op.choice({"weight_dtype", "The format of weight and bias", {"dtype", "dtype", "dtype", "dtype", "f32"}});
  op.choice({"conv_state_dtype", "The format of conv_state", {"dtype", "dtype", "dtype", "dtype", "f32"}});
  const Axis taps = op.axis({.name = "taps", .item = "tap", .doc = "W", .min = 2, .max = 6, .edges = {4}});
  const auto needed = [taps, window = batch.window](const Sizes& s) { return s[taps] - 2 + s[window]; };
  const Axis spare =
      op.axis({.name = "spare_columns", .doc = "columns of conv_state beyond taps - 2 + window", .min = 0, .max = 3});
  const Axis columns = op.derived("columns", "column", "taps - 2 + window + spare_columns",
                                  [=](const Sizes& s) { return needed(s) + s[spare]; });
  op->axes[spare.id].infer = [=](const Sizes& s) { return s[columns] - needed(s); };

  Conv conv{.channels = channels, .taps = taps, .slot = slot};
  conv.x = op.input("x", "The new tokens", {batch.tokens, channels}, "dtype", fills::activation());
  conv.weight =
      op.input("weight", "The last tap meets the current token", {channels, taps}, "weight_dtype", fills::weight(0.5));
  conv.bias = op.optional(op.input("bias", "Added to each sum", {channels}, "weight_dtype", fills::weight(0.5)));
  conv.state = declare_pool(op, "conv_state", "Earlier inputs, oldest first", slot, {channels, columns},
                            "conv_state_dtype", fills::activation());
  op[conv.weight].strides = op[conv.state].strides = Strides::transposed;
  op.step({"round-products", "each product is rounded to 16 bits before it is added, as in vLLM"});
  op.step({"round-newest-product",
           "beside an f32 state only the newest token's product is rounded to 16 bits, as in SGLang",
           [conv](const Call& call) {
             return call.input(conv.x)->format != Format::f32 && call.input(conv.state)->format == Format::f32;
           }});
  op.step({"truncate-products",
           "each product is cut to 16 bits before it is added, as where Triton 3.6 to 3.8 multiply bf16 on RDNA"});
  op.step({"narrow-before-activation",
           "the sum is rounded to 16 bits before the activation, as by torch's conv1d in transformers"});
  op.step({"cast-to-state", "x and the result pass through the format of conv_state, as in vLLM",
           [conv](const Call& call) { return call.input(conv.x)->format != call.input(conv.state)->format; }});
  return conv;
}

Settings Conv::preset(const Model& model) {
  return {{"taps", std::to_string(model.at("taps"))},
          {"x.layout", pitch(model.at("qkvz_width"))},
          {"conv_state.layout", "transposed"},
          {"conv_state_dtype", "dtype"},
          {"weight_dtype", "dtype"},
          {"bias", "no"}};
}

Conv::Filter Conv::filter(const Frame& f, Span channel_span) const {
  const Format format = input_format(f, *this);
  Filter result{channel_span, f.load(weight(channel_span, all).transposed()),
                f.has(bias) ? f.load(bias(channel_span)) : Balls()};
  if (format != f.format(weight) || format == Format::f32) return result;
  if (f.uses("round-products")) result.products = f.narrowing(format);
  if (f.uses("round-newest-product"))
    std::tie(result.products, result.unrounded) = std::pair(f.narrowing(format), f[taps] - 1);
  if (f.uses("truncate-products")) result.products = {format, Rounding::toward_zero};
  if (f.uses("narrow-before-activation")) result.total = f.narrowing(format);
  return result;
}

Balls Conv::window(const Frame& f, Index n, Span tokens, Span channel_span) const {
  const Sequence& sequence = f.sequences()[n];
  const Index history = f[taps] - 1;
  const Index first = std::max(tokens.begin - history, sequence.tokens.begin);
  const Index old = history - (tokens.begin - first);
  Balls fresh = f.load(x(Span{first, tokens.end() - first}, channel_span));
  if (input_format(f, *this) != f.format(x)) fresh = f.narrow(fresh, f.format(state));
  if (old == 0) return fresh;
  if (!has_history(f.call(), n)) return stack(Balls::filled(old, channel_span.count, 0), fresh);
  const Span columns{accepted(f, n) - 1 + history - old, old};
  return stack(f.load(state(source_slot(f.input(slot), n, 1), channel_span, columns).transposed()), fresh);
}

// The state becomes the end of (history, new tokens). A speculative step keeps every new token, so that the next can
// roll back to any of them; other steps keep taps - 1 values.
void Conv::expect_states(Frame& frame, bool speculative) const {
  frame.parallel(std::ssize(frame.sequences()), [&](Frame& f, Index n) {
    const Sequence& sequence = f.sequences()[n];
    if (!sequence.live()) return;
    const Index place = source_slot(f.input(slot), n, 1);
    const Index history = f[taps] - 1;
    const Index length = sequence.tokens.count;
    const Index kept = speculative ? history - 1 + length : history;
    const Index fresh = std::min(kept, length);
    const Index old = kept - fresh;
    const auto columns = [&](Index begin, Index count) { return state(place, all, Span{begin, count}).transposed(); };
    if (has_history(f.call(), n)) {
      f.expect_copy(columns(0, old), columns(accepted(f, n) - 1 + history - old, old));
    } else {
      f.expect_zeros(columns(0, old));
    }
    f.expect_copy(columns(old, fresh), x(Span{sequence.tokens.end() - fresh, fresh}, all));
    f.expect_copy(columns(kept, -1), columns(kept, -1));
  });
}

Op causal_conv1d_prefill() {
  OpBuilder op("causal_conv1d_prefill", "Depthwise causal convolution over packed sequences.",
               "z = (taps - 1 values of history, or zeros) followed by the sequence's x\n"
               "out[t] = activation(bias + sum over j of weight[j] * z[t + j])\n"
               "conv_state[slot][0 .. taps - 2] = the last taps - 1 values of z");
  return conv_op(op, declare_prefill_batch(op));
}

Op causal_conv1d_update() {
  OpBuilder op(
      "causal_conv1d_update", "The decode step of the causal convolution: plain, varlen or speculative.",
      "z = conv_state[slot][m - 1 .. m + taps - 3] followed by the sequence's x;  m = num_accepted, or 1\n"
      "out[t] = activation(bias + sum over j of weight[j] * z[t + j])\n"
      "conv_state[slot] begins with the last taps - 1 values of z; with num_accepted, with all of z but the first");
  return conv_op(op, declare_decode_batch(op, false));
}

}  // namespace radiance::ops
