#include <numeric>

#include "chunked.hpp"
#include "fills.hpp"

namespace radiance::ops {
namespace {

// Where a kernel's chunks begin decides which tokens see a narrowed snapshot, and which a deep solve.
constexpr std::array<Index, 3> other_chunks{128, 32, 16};
// For all other sizes: a solve this deep, in which every token may see a snapshot as well.
constexpr Index any_chunk = 256;
std::string chunk_step(Index size) { return "chunks-of-" + std::to_string(size); }

// How far some value heads of one key head have come through sequence `n`.
struct Progress {
  Index n;
  Span heads;
  Index chunk = 0;
  std::unique_ptr<DeltaScan> scan;
  std::vector<double> errors;  // Squared, of each head so far.
};

Balls differences(const Balls& sums) {
  const Balls terms = Balls::allocate(sums.rows, sums.columns, 1);
  std::adjacent_difference(sums.mid, sums.mid + sums.size(), terms.mid);
  return terms;
}

struct Prefill {
  Heads heads;
  Operand q, k, v, g, beta, initial, out, final;
  Param scale;
  std::optional<Operand> inverse;  // With it, g is summed.

  static Prefill declare(const Chunked& stage, bool is_solved) {
    OpBuilder& op = stage.op;
    Prefill prefill{.heads = stage.heads};
    prefill.q = stage.keys("q", "Queries");
    prefill.k = stage.keys("k", "Keys, of about unit length");
    prefill.v = stage.values("v", "Values");
    prefill.g = is_solved ? stage.summed_decay()
                          : op.input("g", "The log decay per token", {stage.batch.tokens, stage.heads.value_heads},
                                     "f32", gdn_fills::log_decay);
    prefill.beta = stage.beta();
    prefill.initial = stage.initial_state();
    prefill.out = op.output("out", "What each query reads", stage.per_value(), "dtype");
    prefill.final = stage.final_state();
    prefill.scale = declare_scale(op, stage.heads.key_size);
    return prefill;
  }

  Balls first_state(const Frame& f, Index n, Index head) const {
    return f.has(initial) ? f.load(initial(n, head, all, all))
                          : Balls::filled(f[heads.value_size], f[heads.key_size], 0);
  }

  void start(const Frame& f, Progress& at) const {
    std::vector<Balls> states;
    for (Index head = at.heads.begin; head < at.heads.end(); ++head) states.push_back(first_state(f, at.n, head));
    at.scan = DeltaScan::start(
        states, f.real(scale),
        {f.format(k), f.format(out), f.format(final), f.uses("any-chunks"), f.uses("tf32-merges")}, f.effort());
    at.errors.resize(states.size());
  }

  void expect_chunk(Frame& f, Progress& at, Span tokens, Span next) const {
    const Index key_head = at.heads.begin / f[heads.ratio];
    at.scan->start_chunk(f.load(q(tokens, key_head, all)), f.load(k(tokens, key_head, all)));
    for (Index i = 0; i < at.heads.count; ++i) {
      const Index head = at.heads.begin + i;
      f.need_soon({out(tokens, head, all)});
      if (head + 1 < at.heads.end()) {
        f.need_soon({v(tokens, head + 1, all)});
      } else {
        f.need_soon({q(next, key_head, all), k(next, key_head, all), v(next, at.heads.begin, all)});
      }
      const Balls gates = f.load(g(tokens, head));
      const Balls solved =
          inverse ? lower_triangle(f.load((*inverse)(tokens, head, Span{0, tokens.count})), 0) : Balls();
      const NoisyTile tile = at.scan->advance(i, f.load(v(tokens, head, all)), inverse ? differences(gates) : gates,
                                              f.load(beta(tokens, head)), solved);
      at.errors[i] += f.expect_noisy(out(tokens, head, all), tile);
    }
  }

  // Takes a few chunks, and returns whether there are more.
  bool expect_within_noise(Frame& f, Progress& at) const {
    constexpr Index chunks_per_step = 4;
    const Span sequence = f.sequences()[at.n].tokens;
    Index size = f.uses("any-chunks") ? any_chunk : chunk_tokens;
    for (const Index other : other_chunks) size = f.uses(chunk_step(other)) ? other : size;
    const Index chunks = ceil_div(sequence.count, size);
    if (!at.scan) start(f, at);
    for (const Index end = std::min(at.chunk + chunks_per_step, chunks); at.chunk < end && !f.satisfied(); ++at.chunk) {
      expect_chunk(f, at, piece_of(sequence, at.chunk, size),
                   at.chunk + 1 < chunks ? piece_of(sequence, at.chunk + 1, size) : Span{0, 0});
    }
    if (at.chunk < chunks) return true;
    for (Index i = 0; i < at.heads.count; ++i) {
      const Index head = at.heads.begin + i;
      f.expect_noisy_total(out(sequence, head, all), at.scan->output_noise(i), at.errors[i]);
      f.expect_noisy(final(at.n, head, all, all).transposed(), at.scan->state(i));
    }
    at.scan.reset();
    return false;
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

  void expect(Frame& frame, bool is_chunked) const {
    const Index sequences = std::ssize(frame.sequences());
    const Index value_heads = frame[heads.value_heads];
    // Value heads share their key head's products, unless that would leave cores idle.
    const bool shares = is_chunked && sequences * frame[heads.key_heads] >= Frame::threads();
    const Index group = shares ? frame[heads.ratio] : 1;
    std::vector<Progress> tasks;
    for (Index first = 0; first < sequences * value_heads; first += group)
      tasks.push_back({first / value_heads, {first % value_heads, group}});
    frame.parallel_in_steps(std::ssize(tasks), [&](Frame& f, Index task) {
      Progress& at = tasks[task];
      if (is_chunked && f.sequences()[at.n].live()) return expect_within_noise(f, at);
      for (Index head = at.heads.begin; head < at.heads.end(); ++head) expect_recurrence(f, at.n, head);
      return false;
    });
  }
};

}  // namespace

Op gdn_prefill() {
  OpBuilder op("gdn_prefill", "The delta rule over whole sequences: every chunk stage, or any equivalent.",
               "S = initial_state[n], or zeros\n"
               "for each token:  S = exp(g) * S;  S += beta * (v - S k) k^T;  out = S (scale * q)\nfinal_state[n] = S");
  const Prefill prefill = Prefill::declare(Chunked(op, true, true), false);
  op.step({"chunked",
           "any operand of a matrix product may be narrowed to the format of k, which for f32 is TF32; judged by the "
           "noise envelope, "
           "in which less error is never a fault. Without this step the token-by-token f32 bound applies"});
  op->recipes = {"chunked"};
  for (const Index size : other_chunks) {
    op.step({chunk_step(size), "chunks have " + std::to_string(size) + " tokens, not 64"});
    op->recipes.push_back("chunked+" + chunk_step(size));
  }
  op.step({"any-chunks", "chunks have some other size, so that any token may begin one"});
  op->recipes.emplace_back("chunked+any-chunks");
  op.step({"tf32-merges", "beside f16 operands, the blocks of the inverse are merged in TF32, as in SGLang",
           [k = prefill.k](const Call& call) { return call.input(k)->format == Format::f16; }});
  return op.reference([=](Frame& frame) { prefill.expect(frame, frame.uses("chunked")); });
}

Op gdn_chunk_scan() {
  OpBuilder op("gdn_chunk_scan", "gdn_wu, gdn_chunk_h and gdn_chunk_o in one launch, judged by the noise envelope.",
               "for each chunk:  v_new[i] = sum over j <= i of A[i, j] * beta[j] * (v[j] - exp(g[j]) * S k[j])\n"
               "out as in gdn_chunk_o, and then S as in gdn_chunk_h");
  const Chunked stage(op, true, false);
  Prefill scan = Prefill::declare(stage, true);
  scan.inverse = op.input("A", "The output of gdn_kkt_solve", stage.squares(), "dtype",
                          gdn_fills::solved_inverse(stage.heads.key_size, stage.heads.ratio));
  op[scan.k].fill = gdn_fills::solved_key;
  op[scan.beta].fill = gdn_fills::solved_beta;
  // A row of A is drawn from the keys of half a chunk.
  op->work = [products = op->work, tokens = stage.batch.tokens, heads = stage.heads](const Sizes& s) {
    return products(s) + s[tokens] * s[heads.value_heads] * (2 * s[heads.key_size] + 128);
  };
  return op.reference([=](Frame& frame) { scan.expect(frame, true); });
}

}  // namespace radiance::ops
