#include "fills.hpp"
#include "gdn.hpp"
#include "radiance/core/error.hpp"

namespace radiance::ops {
namespace {

double upper_bound(const Balls& scalar) {
  return std::abs(scalar.mid[0]) + (scalar.radius != nullptr ? scalar.radius[0] : 0);
}

// The slot that keeps the state after a token, if any does.
std::optional<Index> destination(const Frame& f, Operand slot, Index n, Index token) {
  const Index length = f.sequences()[n].tokens.count;
  const Index place = source_slot(f.input(slot), n, token + 1);
  for (Index later = token + 1; later < length; ++later) {
    if (source_slot(f.input(slot), n, later + 1) == place) return std::nullopt;
  }
  return place == f.null_slot() ? std::nullopt : std::optional(place);
}

Decode::Ending declare_gated_norm(OpBuilder& op, std::vector<Axis> axes) {
  const Operand z = op.optional(op.input("z", "The gate of the norm", axes, "dtype", fills::moderate(2)));
  const Operand weight = op.input("norm_weight", "Comes with z", {axes.back()}, "dtype", fills::moderate());
  op[z].opt_in = op[weight].opt_in = op[weight].optional = true;
  op[weight].present = op[z].present;
  const Param eps = op.param({.name = "norm_eps",
                              .doc = "The eps of gated_rmsnorm",
                              .type = ParamType::real,
                              .values = {"1e-06", "1e-05"},
                              .opt_in = true});
  const Param activation = op.param({.name = "norm_activation",
                                     .doc = "Applied to z",
                                     .values = {"silu", "sigmoid"},
                                     .synonyms = {{"swish", "silu"}},
                                     .opt_in = true});
  op->validate = [=](const Call& call) {
    if ((call.input(z) == nullptr) != (call.input(weight) == nullptr))
      throw InputError("the operands z and norm_weight come together, but one is missing");
  };
  return [=](const Frame& f, Index token, Index head, const Balls& output) {
    if (!f.has(z)) return output;
    const auto weigh = [&](const Balls& normalized) { return normalized * f.load(weight(all)); };
    return gated_norm(output, f.real(eps), weigh, f.load(z(token, head, all)), f.word(activation));
  };
}

}  // namespace

void Recurrence::restart(const Balls& state) {
  state_ = state;
  drift_ = row_norms(state, false);
}

// Elementwise radii would nearly double at each step. But a step multiplies each state row by decay (I - beta k k^T),
// which is a contraction while beta |k|^2 lies in [0, 2]. So each step starts from the midpoints, and earlier errors
// are carried as one 2-norm per row, which bounds every element of the row and, times |q|, its output. The carried
// error passes through the step's roundings too, which is the factor with sum_error.
Balls Recurrence::step(const HeadInputs& inputs, Index token) {
  const auto at = [token](const Balls& rows) { return rows.slice({token, 1}); };
  const Balls q = at(inputs.q);
  const Balls k = at(inputs.k);
  const Balls beta = at(inputs.beta);
  const Balls decay = exp(at(inputs.g));
  const Balls decayed = state_.midpoints() * decay;
  const Balls update = (at(inputs.v) - matrix_product(k, decayed, Transpose::right)) * beta;
  const Balls next = decayed + transpose(update) * k;

  const double key_norm = row_norms(k, true).mid[0];
  const double write = upper_bound(beta) * key_norm * key_norm;
  const double negative_write = std::max(0.0, upper_bound(beta) - 2 * std::max(beta.mid[0], 0.0)) * key_norm * key_norm;
  const double rounding = sum_error(k.columns + 4) * (1 + write);
  const Balls carried =
      drift_ * Balls::scalar(upper_bound(decay) * (std::max(1 + negative_write, write - 1) + rounding));
  const Balls reach = carried * Balls::scalar(row_norms(q, true).mid[0] * (1 + rounding));
  state_ = widened(next, carried);
  drift_ = row_norms(widened(row_norms(next, false), carried), true);
  return widened(matrix_product(q, next, Transpose::right), transpose(reach));
}

Decode Decode::declare(OpBuilder& op, const StatefulBatch& batch, const Heads& heads) {
  op.choice({"state_dtype", "The format of state", {"f32", "f32", "dtype"}});
  Decode decode{.heads = heads, .gates = Gates::declare(op, batch.tokens, heads.value_heads), .slot = batch.slot};
  decode.state =
      declare_pool(op, "state", "One matrix per value head, keys fastest", batch.slot,
                   {heads.value_heads, heads.value_size, heads.key_size}, "state_dtype", fills::wide_state(0.25));
  decode.out = op.output("out", "What each query reads", {batch.tokens, heads.value_heads, heads.value_size}, "dtype");
  decode.scale = declare_scale(op, heads.key_size);
  decode.l2norm = op.param({.name = "l2norm",
                            .doc = "Whether q and k are normalised first",
                            .values = {"1", "1", "0"},
                            .synonyms = {{"true", "1"}, {"false", "0"}}});
  decode.eps = declare_fused_eps(op);
  op.step({"narrow-qk", "the normalised q and k are rounded to the output's format"});
  op.step({"narrow-state", "the state passes through 16 bits after every token"});
  // A small head takes as long as one that fills a block.
  op->work = [=](const Sizes& s) {
    return s[batch.tokens] * s[heads.value_heads] * std::max<Index>(s[heads.value_size] * s[heads.key_size], 2048);
  };
  return decode;
}

void Decode::expect(Frame& frame, const Source& source, const Ending& ending) const {
  const Index value_heads = frame[heads.value_heads];
  const Format pool = frame.format(state);
  frame.parallel(std::ssize(frame.sequences()) * value_heads, [&](Frame& f, Index task) {
    const Index n = task / value_heads;
    const Index head = task % value_heads;
    const Sequence& sequence = f.sequences()[n];
    if (!sequence.live()) return;
    HeadInputs inputs = source(f, n, head);
    if (f.word(l2norm) == "1") {
      for (Balls* rows : {&inputs.q, &inputs.k})
        *rows = f.narrow_if("narrow-qk", l2_normalized(*rows, f.real(eps)), f.format(out));
    }
    inputs.q = inputs.q * Balls::scalar(f.real(scale));
    inputs.g = gates.g(f, sequence.tokens, {head, 1});
    inputs.beta = gates.beta(f, sequence.tokens, {head, 1});

    Recurrence recurrence(f.load(state(source_slot(f.input(slot), n, accepted(f, n)), head, all, all)));
    for (Index token = 0; token < sequence.tokens.count; ++token) {
      const Index row = sequence.tokens.begin + token;
      const Balls output = recurrence.step(inputs, token);
      f.expect(out(row, head, all), ending ? ending(f, row, head, output) : output);
      if (f.uses("narrow-state"))
        recurrence.restart(f.narrow(recurrence.state(), pool == Format::f32 ? Format::bf16 : pool));
      const std::optional<Index> place = destination(f, slot, n, token);
      if (!place) continue;
      f.expect(state(*place, head, all, all), recurrence.state());
      // An f32 slot shows the very state that the kernel went on with, so errors need not pile up.
      const bool is_last = token + 1 == sequence.tokens.count;
      if (!is_last && (pool == Format::f32 || f.uses("narrow-state"))) {
        recurrence.restart(
            given_rounding(recurrence.state(), f.observed(state(*place, head, all, all)), f.rounding(state)));
      }
    }
  });
}

Op gdn_decode() {
  OpBuilder op(
      "gdn_decode", "The delta rule on a few tokens per sequence, with its gates, over a pool of states.",
      "S = state[slot[n, m - 1]];  m = num_accepted, or 1;  g and beta as in gdn_gating\n"
      "for each token t:  S = exp(g) * S;  S += beta * (v - S k) k^T;  out = S (scale * q);  state[slot[n, t]] = S\n"
      "With one slot per sequence, that slot is read and receives the last state.\n"
      "With z:  out = gated_rmsnorm(out, z, norm_weight), with no rounding in between.");
  declare_dtype(op);
  gdn_fills::declare_keys(op);
  const StatefulBatch batch = declare_decode_batch(op, true);
  const Heads heads = Heads::declare(op);
  const Operand q = op.input("q", "Queries", {batch.tokens, heads.key_heads, heads.key_size}, "dtype", gdn_fills::key);
  const Operand k = op.input("k", "Keys", {batch.tokens, heads.key_heads, heads.key_size}, "dtype", gdn_fills::key);
  const Operand v =
      op.input("v", "Values", {batch.tokens, heads.value_heads, heads.value_size}, "dtype", gdn_fills::value);
  op[q].strides = op[k].strides = op[v].strides = Strides::any;
  const Decode decode = Decode::declare(op, batch, heads);
  const Decode::Ending norm = declare_gated_norm(op, op[decode.out].forms[0].axes);
  op->recipes = {"plain", "narrow-beta"};
  op->preset = [declared = op.declared()](const Model& model, Index) {
    Settings settings = Gates::preset(model);
    settings.insert({*decode_step.begin(), {"state_dtype", "f32"}, {"l2norm", "1"}, {"scale", "auto"}});
    for (const char* name : {"q.layout", "k.layout", "v.layout"}) settings[name] = pitch(model.at("qkvz_width"));
    return head_preset(declared, model, settings);
  };
  return op.reference([=](Frame& frame) {
    const auto inputs = [&](const Frame& f, Index n, Index head) {
      const Span tokens = f.sequences()[n].tokens;
      const Index key_head = head / f[heads.ratio];
      return HeadInputs{f.load(q(tokens, key_head, all)), f.load(k(tokens, key_head, all)),
                        f.load(v(tokens, head, all))};
    };
    decode.expect(frame, inputs, norm);
  });
}

}  // namespace radiance::ops
