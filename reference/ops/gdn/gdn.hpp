// The stages of the gated delta net layer, as pieces that ops declare and compose.
#pragma once

#include <cmath>

#include "../common.hpp"

namespace radiance::ops {

inline constexpr Index chunk_tokens = 64;

struct Heads {
  Axis key_size;
  Axis value_size;
  Axis key_heads;
  Axis ratio;
  Axis value_heads;

  static Heads declare(OpBuilder& op, bool with_values = true);
};
/// For ops that see no keys.
Axis declare_value_heads(OpBuilder& op);

/// The model's value for each head axis that the op has, with `more` on top.
Narrowing head_preset(const Op& op, const Model& model, const Settings& more);
/// A batch of prefills, each cut into chunks from its own start.
PackedBatch declare_chunked_batch(OpBuilder& op);
/// Call last: the preset depends on the axes declared.
void declare_prefill_preset(OpBuilder& op);

Param declare_scale(OpBuilder& op, Axis key_size);

/// Of the l2norm inside a fused kernel.
Param declare_fused_eps(OpBuilder& op);
/// A column: one over the root of each row's sum of squares plus `eps`.
Balls reciprocal_norms(const Balls& rows, double eps);
inline Balls l2_normalized(const Balls& rows, double eps) { return rows * reciprocal_norms(rows, eps); }

/// Of balls or of expressions.
template <class Values>
Values log_decay(const Values& a, const Values& log_rate, const Values& bias) {
  return -exp(log_rate) * softplus(a + bias);
}

inline Expression inverse_rms(Expression rows, double eps) { return rsqrt(mean(rows * rows) + eps); }
Balls inverse_rms(const Balls& rows, double eps);

/// Of balls or of expressions. `weigh` applies the weight to the normalised rows.
template <class Values, class Weigh>
Values gated_norm(const Values& rows, double eps, const Weigh& weigh, const Values& z, const std::string& activation) {
  return weigh(rows * inverse_rms(rows, eps)) * (activation == "silu" ? silu(z) : sigmoid(z));
}

/// The log decay and the write strength, from their projections.
struct Gates {
  Operand a, b, A_log, dt_bias;

  static Gates declare(OpBuilder& op, Axis tokens, Axis value_heads);
  /// a and b as the two halves of one projection.
  static Settings preset(const Model& model);

  Balls g(const Frame& frame, Span tokens, Span heads) const;
  Balls beta(const Frame& frame, Span tokens, Span heads) const;
};

/// The inputs of one value head, one row per token.
struct HeadInputs {
  Balls q, k, v, g, beta;
};

/// The delta rule, token by token in f32, with a proven bound.
class Recurrence {
 public:
  /// `state` is [V, K].
  explicit Recurrence(const Balls& state) { restart(state); }

  void restart(const Balls& state);
  /// Takes one token, with q already scaled, and returns its output.
  Balls step(const HeadInputs& inputs, Index token);
  const Balls& state() const { return state_; }

 private:
  Balls state_;
  Balls drift_;  ///< A column: a bound on the 2-norm of each state row's error.
};

/// The recurrence over a pool of state slots.
struct Decode {
  Heads heads;
  Gates gates;
  Operand slot, state, out;
  Param scale, l2norm, eps;

  /// q, k and v of one sequence and value head.
  using Source = std::function<HeadInputs(const Frame&, Index sequence, Index value_head)>;
  /// What becomes of one head's output before it is rounded.
  using Ending = std::function<Balls(const Frame&, Index token, Index value_head, const Balls& output)>;

  static Decode declare(OpBuilder& op, const StatefulBatch& batch, const Heads& heads);
  void expect(Frame& frame, const Source& source, const Ending& ending = {}) const;
};

}  // namespace radiance::ops
