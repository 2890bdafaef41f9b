#include "gdn_chunked.hpp"
#include "gdn_fills.hpp"
#include "ops.hpp"

namespace radiance::ops {
namespace {

// Where a kernel's chunks begin decides which tokens see a narrowed snapshot, and which a deep solve.
constexpr std::array<Index, 3> other_chunks{128, 32, 16};
std::string chunk_step(Index size) { return "chunks-of-" + std::to_string(size); }

struct Prefill {
  Heads heads;
  Operand q, k, v, g, beta, initial, out, final;
  Param scale;

  Balls first_state(const Frame& f, Index n, Index head) const {
    return f.has(initial) ? f.load(initial(n, head, all, all))
                          : Balls::filled(f[heads.value_size], f[heads.key_size], 0);
  }

  // `value_heads` share one key head.
  void expect_within_noise(Frame& f, Index n, Span value_heads) const {
    const Span sequence = f.sequences()[n].tokens;
    const Index key_head = value_heads.begin / f[heads.ratio];
    const DeltaFormats formats{f.format(k), f.format(out), f.format(final)};
    std::vector<DeltaScan> scans;
    for (Index head = value_heads.begin; head < value_heads.end(); ++head) {
      scans.emplace_back(transpose(first_state(f, n, head)), f.real(scale), formats, f.effort());
    }
    std::vector<double> errors(scans.size());
    Index chunk = chunk_tokens;
    for (const Index size : other_chunks) chunk = f.uses(chunk_step(size)) ? size : chunk;
    for (Index c = 0; c * chunk < sequence.count && !f.satisfied(); ++c) {
      const Span tokens = piece_of(sequence, c, chunk);
      const DeltaKeys keys(f.load(q(tokens, key_head, all)), f.load(k(tokens, key_head, all)));
      for (Index i = 0; i < value_heads.count; ++i) {
        const Index head = value_heads.begin + i;
        const NoisyTile tile =
            scans[i].advance(keys, f.load(v(tokens, head, all)), f.load(g(tokens, head)), f.load(beta(tokens, head)));
        errors[i] += f.expect_noisy(out(tokens, head, all), tile);
      }
    }
    for (Index i = 0; i < value_heads.count; ++i) {
      const Index head = value_heads.begin + i;
      f.expect_noisy_total(out(sequence, head, all), scans[i].output_noise(), errors[i]);
      f.expect_noisy(final(n, head, all, all).transposed(), scans[i].state());
    }
  }

  void expect_recurrence(Frame& f, Index n, Index head) const {
    const Span sequence = f.sequences()[n].tokens;
    const Index key_head = head / f[heads.ratio];
    Recurrence recurrence(first_state(f, n, head));
    for (Index token = sequence.begin; token < sequence.end() && !f.satisfied(); ++token) {
      const HeadInputs inputs{f.load(q(token, key_head, all)) * Balls::scalar(f.real(scale)),
                              f.load(k(token, key_head, all)), f.load(v(token, head, all)), f.load(g(token, head)),
                              f.load(beta(token, head))};
      f.expect(out(token, head, all), recurrence.step(inputs, 0));
    }
    f.expect(final(n, head, all, all), recurrence.state());
  }
};

}  // namespace

Op gdn_prefill() {
  OpBuilder op("gdn_prefill", "The delta rule over whole sequences: every chunk stage, or any equivalent.",
               "S = initial_state[n], or zeros\n"
               "for each token:  S = exp(g) * S;  S += beta * (v - S k) k^T;  out = S (scale * q)\nfinal_state[n] = S");
  const Chunked stage(op, true, true);
  Prefill prefill{.heads = stage.heads};
  prefill.q = stage.keys("q", "Queries");
  prefill.k = stage.keys("k", "Keys, of about unit length");
  prefill.v = stage.values("v", "Values");
  prefill.g = op.input("g", "The log decay per token", {stage.batch.tokens, stage.heads.value_heads}, "f32",
                       gdn_fills::log_decay);
  prefill.beta = stage.beta();
  prefill.initial = stage.initial_state();
  prefill.out = op.output("out", "What each query reads", stage.per_value(), "dtype");
  prefill.final = stage.final_state();
  prefill.scale = declare_scale(op, stage.heads.key_size);
  op.step(
      {"chunked",
       "any operand of a matrix product may be narrowed to the format of k, or to TF32; judged by the noise envelope, "
       "in which less error is never a fault. Without this step the token-by-token f32 bound applies"});
  op->recipes = {"chunked"};
  for (const Index size : other_chunks) {
    op.step({chunk_step(size), "chunks have " + std::to_string(size) + " tokens, not 64"});
    op->recipes.push_back("chunked+" + chunk_step(size));
  }
  return op.reference([=](Frame& frame) {
    const Index sequences = std::ssize(frame.sequences());
    const Index value_heads = frame[prefill.heads.value_heads];
    // Value heads share their key head's products, unless that would leave cores idle.
    const bool shares = frame.uses("chunked") && sequences * frame[prefill.heads.key_heads] >= Frame::threads();
    const Index group = shares ? frame[prefill.heads.ratio] : 1;
    frame.parallel(sequences * value_heads / group, [&](Frame& f, Index task) {
      const Index n = task * group / value_heads;
      const Span heads{task * group % value_heads, group};
      if (f.uses("chunked") && f.sequences()[n].live()) return prefill.expect_within_noise(f, n, heads);
      for (Index head = heads.begin; head < heads.end(); ++head) prefill.expect_recurrence(f, n, head);
    });
  });
}

}  // namespace radiance::ops
