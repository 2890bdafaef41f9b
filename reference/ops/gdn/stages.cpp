// The stages of the chunked delta rule. Each is bounded from its own observed inputs. i and j are places in a chunk.
#include "block_inverse.hpp"
#include "chunked.hpp"
#include "fills.hpp"

namespace radiance::ops {
namespace {

void for_chunks(Frame& frame, Axis heads, const std::function<void(Frame&, const Stretch&, Index head)>& visit) {
  const std::vector<Stretch> chunks = stretches(frame, chunk_tokens);
  const Index count = frame[heads];
  frame.parallel(std::ssize(chunks) * count,
                 [&](Frame& f, Index task) { visit(f, chunks[task / count], task % count); });
}

Balls column(const Frame& f, Operand per_head, Span tokens, Index head) {
  return f.load(per_head(tokens, head).transposed());
}

// Kernels that work in base 2 rescale the summed decays before they subtract them, which rounds each once.
Balls summed_decays(const Frame& f, Operand g, Span tokens, Index head) {
  const Balls sums = column(f, g, tokens, head);
  return widened(sums, sums * Balls::scalar(0x1p-23));
}

// A chunk's square matrix in rows of 64.
Balls padded_with_zeros(const Balls& square) {
  Balls rows = widened(Balls::filled(square.rows, chunk_tokens, 0), Balls::filled(1, 1, 0));
  paste(square, rows, 0, 0);
  return rows;
}

// A, from the keys and the gates.
struct Mixing {
  Heads heads;
  Operand k, g, beta;

  explicit Mixing(const Chunked& stage)
      : heads(stage.heads), k(stage.keys("k", "Keys")), g(stage.summed_decay()), beta(stage.beta()) {
    stage.op->has_narrow_first_pass = true;
    stage.op.step({"narrow-keys", "beta * k is rounded to the format of k"});
    stage.op.step({"tf32-keys", "beta * k is truncated to TF32"});
  }

  Balls of(const Frame& f, Span tokens, Index head) const {
    const Balls keys = f.load(k(tokens, head / f[heads.ratio], all));
    Balls scaled = f.narrow_if("narrow-keys", keys * column(f, beta, tokens, head), f.format(k));
    if (f.uses("tf32-keys")) scaled = truncate_to_tf32(scaled);
    return decayed_triangle(lower_products(scaled, keys), summed_decays(f, g, tokens, head), -1);
  }

  // In a first pass, heads share the products of their keys. Beta then rounds once and not in each term, so the balls
  // lie within the true ones.
  void for_each(Frame& frame, const std::function<void(Frame&, Span tokens, Index head, const Balls&)>& visit) const {
    for_chunks(frame, heads.key_heads, [&](Frame& f, const Stretch& chunk, Index key_head) {
      const Span tokens = chunk.tokens;
      const Balls keys = f.load(k(tokens, key_head, all));
      const bool shares = f.effort() == Effort::screen && f[heads.ratio] > 1 && keys.grain == 0 &&
                          keys.subnormal_floor == 0 && !f.uses("narrow-keys") && !f.uses("tf32-keys") &&
                          !f.uses(step::coarse);
      const Balls products = shares ? lower_products(keys, keys) : Balls();
      for (Index head = key_head * f[heads.ratio]; head < (key_head + 1) * f[heads.ratio]; ++head) {
        visit(f, tokens, head,
              shares ? decayed_triangle(products * column(f, beta, tokens, head), summed_decays(f, g, tokens, head), -1)
                     : of(f, tokens, head));
      }
    });
  }
};

}  // namespace

Op gdn_cumsum() {
  OpBuilder op("gdn_cumsum", "Sums the log decay within each chunk of 64 tokens.", "out[i] = sum over j <= i of g[j]");
  const PackedBatch batch = declare_chunked_batch(op);
  const Axis heads = declare_value_heads(op);
  gdn_fills::declare_decay(op);
  // Without decay every sum is zero, which shows nothing; so the first head always has some.
  const Fill fill = [](Draw& draw, std::span<double> row) {
    gdn_fills::log_decay(draw, row);
    if (row[0] == 0) row[0] = static_cast<double>(draw.random.between(-64, -1)) / 256;
  };
  const Operand g = op.input("g", "The log decay per token", {batch.tokens, heads}, "f32", fill);
  const Operand out = op.output("out", "The running sums", {batch.tokens, heads}, "f32");
  declare_prefill_preset(op);
  return op.reference([=](Frame& frame) {
    const std::vector<Stretch> chunks = stretches(frame, chunk_tokens);
    frame.parallel(std::ssize(chunks), [&](Frame& f, Index i) {
      f.expect(out(chunks[i].tokens, all), running_sums(f.load(g(chunks[i].tokens, all))));
    });
  });
}

Op gdn_kkt() {
  OpBuilder op("gdn_kkt", "How the writes of a chunk interfere.",
               "out[i, j] = beta[i] * (k[i] . k[j]) * exp(g[i] - g[j]) for j < i, else 0");
  const Chunked stage(op, false, false);
  const Mixing mixing(stage);
  const Operand out = op.output("out", "A, strictly lower triangular in each chunk", stage.squares(), "f32");
  op->recipes = {"plain", "tf32-keys", "narrow-keys"};
  return op.reference([=](Frame& frame) {
    mixing.for_each(frame, [&](Frame& f, Span tokens, Index head, const Balls& square) {
      f.expect(out(tokens, head, all), padded_with_zeros(square));
    });
  });
}

Op gdn_solve_tril() {
  OpBuilder op("gdn_solve_tril", "Inverts a unit lower triangular matrix per chunk and head.", "out = inverse(I + A)");
  const PackedBatch batch = declare_chunked_batch(op);
  const Axis heads =
      op.axis({.name = "value_heads", .item = "head", .doc = "HV", .max = 64, .edges = {2, 4}, .on_edge = 0.6});
  const Axis places = declare_places(op);
  declare_dtype(op);
  gdn_fills::declare_decay(op);
  gdn_fills::declare_keys(op);
  const Operand mixing =
      op.input("A", "Strictly lower triangular in each chunk", {batch.tokens, heads, places}, "f32", gdn_fills::mixing);
  const Operand out = op.output("out", "Ones on the diagonal, zeros above", {batch.tokens, heads, places}, "dtype");
  op.step({"blocked", "diagonal blocks of 16 are inverted, and the rest follows from block products"});
  op->recipes = {"plain", "blocked"};
  op->work = [=](const Sizes& s) { return (8 * s[batch.tokens] + 64 * s[batch.sequences]) * s[heads] * chunk_tokens; };
  declare_prefill_preset(op);
  return op.reference([=](Frame& frame) {
    for_chunks(frame, heads, [&](Frame& f, const Stretch& chunk, Index head) {
      const Balls square = lower_triangle(f.load(mixing(chunk.tokens, head, Span{0, chunk.tokens.count})), -1);
      f.expect(out(chunk.tokens, head, all),
               padded_with_zeros(f.uses("blocked") ? blocked_inverse(square) : unit_lower_inverse(square)));
    });
  });
}

Op gdn_kkt_solve() {
  OpBuilder op("gdn_kkt_solve", "gdn_kkt, then gdn_solve_tril, in one launch.",
               "A = gdn_kkt(k, g, beta);  out = inverse(I + A)");
  const Chunked stage(op, false, false);
  const Mixing mixing(stage);
  const Operand out = op.output("out", "Ones on the diagonal, zeros above", stage.squares(), "dtype");
  op.step({"narrow-mixing", "A is rounded to the format of k, as in libr4d"});
  op.step({"narrow-blocks",
           "diagonal blocks of 16 are inverted, and merged in any order by products whose factors are rounded to the "
           "format of k, as in libr4d"});
  op.step({"tf32-blocks", "the same with factors that may be truncated to TF32"});
  op->recipes = {"plain",
                 "narrow-mixing+narrow-blocks",
                 "tf32-blocks",
                 "tf32-keys+tf32-blocks",
                 "narrow-keys+tf32-blocks",
                 "narrow-blocks",
                 "narrow-keys+narrow-mixing+narrow-blocks"};
  op->work = [products = op->work, tokens = stage.batch.tokens, heads = stage.heads.value_heads](const Sizes& s) {
    return products(s) + 8 * s[tokens] * s[heads] * chunk_tokens;
  };
  return op.reference([=](Frame& frame) {
    const Format narrow = frame.format(mixing.k);
    const bool narrows = frame.uses("narrow-blocks");
    const Loss loss = narrows ? Loss::to_nearest(narrow) : Loss::to_tf32();
    mixing.for_each(frame, [&](Frame& f, Span tokens, Index head, const Balls& unnarrowed) {
      const Balls square = f.narrow_if("narrow-mixing", unnarrowed, narrow);
      Balls inverse = narrows                 ? merged_inverse(square, f.narrow(square, narrow), loss)
                      : f.uses("tf32-blocks") ? merged_inverse(square, widened(square, loss.of(square)), loss)
                                              : unit_lower_inverse(square);
      // Blocks are kept as they were narrowed, which only an output of that format hides.
      if (narrows && f.format(out) != narrow) inverse = widened(inverse, lower_triangle(loss.of(inverse), -1));
      f.expect(out(tokens, head, all), padded_with_zeros(inverse));
    });
  });
}

Op gdn_wu() {
  OpBuilder op("gdn_wu", "Applies the inverse to the scaled keys and values.",
               "u[i] = sum over j <= i of A[i, j] * beta[j] * v[j]\nw[i] = sum over j <= i of A[i, j] * beta[j] * k[j] "
               "* exp(g[j])");
  const Chunked stage(op, true, false);
  const Heads heads = stage.heads;
  const Operand k = stage.keys("k", "Keys");
  const Operand v = stage.values("v", "Values");
  const Operand beta = stage.beta();
  const Operand g = stage.summed_decay();
  const Operand inverse =
      op.input("A", "The output of gdn_solve_tril", stage.squares(), "dtype", gdn_fills::unit_lower);
  const Operand w = op.output("w", "Mixed keys", {stage.batch.tokens, heads.value_heads, heads.key_size}, "dtype");
  const Operand u = op.output("u", "Mixed values", stage.per_value(), "dtype");
  op.step({"narrow-operands", "the scaled keys and values are rounded to their own format"});
  op.step({"narrow-keys", "beta * k is rounded before the decay is applied, as it is where beta has 16 bits"});
  op->recipes = {"narrow-operands", "narrow-operands+narrow-keys", "plain"};
  return op.reference([=](Frame& frame) {
    for_chunks(frame, heads.value_heads, [&](Frame& f, const Stretch& chunk, Index head) {
      f.need_soon({w(chunk.tokens, head, all), v(chunk.tokens, head, all), u(chunk.tokens, head, all)});
      const Balls strengths = column(f, beta, chunk.tokens, head);
      const Balls square = lower_triangle(f.load(inverse(chunk.tokens, head, Span{0, chunk.tokens.count})), 0);
      const auto mixed = [&](const Balls& rows, Operand source) {
        return matrix_product(square, f.narrow_if("narrow-operands", rows, f.format(source)), Transpose::neither);
      };
      const Balls keys =
          f.narrow_if("narrow-keys", f.load(k(chunk.tokens, head / f[heads.ratio], all)) * strengths, f.format(k));
      f.expect(w(chunk.tokens, head, all), mixed(keys * exp(summed_decays(f, g, chunk.tokens, head)), k));
      f.expect(u(chunk.tokens, head, all), mixed(f.load(v(chunk.tokens, head, all)) * strengths, v));
    });
  });
}

Op gdn_chunk_h() {
  OpBuilder op("gdn_chunk_h", "Carries the state from chunk to chunk.",
               "for each chunk c, whose last place is e:  h[c] = S;  v_new[i] = u[i] - S w[i]\n"
               "S = exp(g[e]) * S + sum over i of exp(g[e] - g[i]) * v_new[i] k[i]^T");
  const Chunked stage(op, true, false);
  const Heads heads = stage.heads;
  const Operand k = stage.keys("k", "Keys");
  const Operand w = op.input("w", "Mixed keys", {stage.batch.tokens, heads.value_heads, heads.key_size}, "dtype",
                             gdn_fills::normal(0.02));
  const Operand u = stage.values("u", "Mixed values");
  const Operand g = stage.summed_decay();
  const Operand initial = stage.initial_state();
  const Operand h = op.output("h", "The state before each chunk", stage.snapshots(), "dtype");
  const Operand v_new = op.output("v_new", "What each token writes", stage.per_value(), "dtype");
  const Operand final = stage.final_state();
  op.step({"narrow-operands", "v_new comes from the rounded snapshot h, and is rounded once it is decayed"});
  op.step({"decay-keys", "the decay goes on the keys, which are rounded, and not on v_new"});
  op.step({"narrow-state", "the state is carried in the format of h"});
  op->recipes = {"narrow-operands", "narrow-operands+decay-keys", "plain"};
  return op.reference([=](Frame& frame) {
    const std::vector<Index> firsts = first_chunks(frame.call().batch());
    frame.parallel(std::ssize(frame.sequences()) * frame[heads.value_heads], [&](Frame& f, Index task) {
      const Index n = task / f[heads.value_heads];
      const Index head = task % f[heads.value_heads];
      const Sequence& sequence = f.sequences()[n];
      const auto operand = [&](const Balls& values) { return f.narrow_if("narrow-operands", values, f.format(k)); };
      Balls state = f.has(initial) ? f.load(initial(n, head, all, all))
                                   : Balls::filled(f[heads.value_size], f[heads.key_size], 0);
      for (Index c = 0; c * chunk_tokens < sequence.tokens.count; ++c) {
        const Span tokens = piece_of(sequence.tokens, c, chunk_tokens);
        const Region snapshot = h(firsts[n] + c, head, all, all);
        f.need_soon({v_new(tokens, head, all), k(tokens, head / f[heads.ratio], all)});
        if (tokens.end() < sequence.tokens.end()) {
          const Span next = piece_of(sequence.tokens, c + 1, chunk_tokens);
          f.need_soon({h(firsts[n] + c + 1, head, all, all), u(next, head, all), w(next, head, all)});
        }
        f.expect(snapshot, state);
        // The chunk restarts from the kernel's own snapshot, so no radius feeds back and none can grow without bound.
        const Balls seen = f.observed(snapshot);
        state = f.uses("narrow-state") ? seen : given_rounding(state, seen, f.rounding(h));
        const Balls values = f.load(u(tokens, head, all));
        const Balls writes = matrix_product(-f.load(w(tokens, head, all)), f.uses("narrow-operands") ? seen : state,
                                            Transpose::right, &values);
        f.expect(v_new(tokens, head, all), writes);

        const Balls sums = summed_decays(f, g, tokens, head);
        const Balls last = sums.slice({tokens.count - 1, 1});
        const Balls decays = exp(last - sums);
        const Balls keys = f.load(k(tokens, head / f[heads.ratio], all));
        const Balls kept = state * exp(last);
        state = f.uses("decay-keys") ? matrix_product(operand(writes), operand(keys * decays), Transpose::left, &kept)
                                     : matrix_product(operand(writes * decays), keys, Transpose::left, &kept);
      }
      // No chunk follows the last, so a kernel may store that state with or without narrowing it.
      if (f.uses("narrow-state")) state = widened(state, f.narrow(state, f.format(h)) - state);
      f.expect(final(n, head, all, all), state);
    });
  });
}

Op gdn_chunk_o() {
  OpBuilder op("gdn_chunk_o", "Reads each chunk's output from its snapshot and its own writes.",
               "out[i] = scale * (exp(g[i]) * h[c] q[i] + sum over j <= i of (q[i] . k[j]) * exp(g[i] - g[j]) * v[j])");
  const Chunked stage(op, true, false);
  const Heads heads = stage.heads;
  op.choice({"out_dtype", "The format of out", {"dtype", "dtype", "f32"}});
  const Operand q = stage.keys("q", "Queries");
  const Operand k = stage.keys("k", "Keys");
  const Operand v = stage.values("v", "v_new of gdn_chunk_h");
  const Operand h = op.input("h", "The state before each chunk", stage.snapshots(), "dtype", fills::moderate(0.5));
  const Operand g = stage.summed_decay();
  const Operand out = op.output("out", "What each query reads", stage.per_value(), "out_dtype");
  const Param scale = declare_scale(op, heads.key_size);
  op.step({"narrow-scores", "the decayed scores are rounded to the format of v"});
  op.step({"scale-scores", "the scale is applied before the scores are rounded"});
  op->recipes = {"narrow-scores", "plain", "narrow-scores+scale-scores"};
  return op.reference([=](Frame& frame) {
    const bool scales_first = frame.uses("scale-scores");
    const Balls factor = Balls::scalar(frame.real(scale));
    const auto score_rounding = frame.uses("narrow-scores") && frame.format(v) != Format::f32
                                    ? std::optional(frame.narrowing(frame.format(v)))
                                    : std::nullopt;
    // A small call gains little from a first pass, and keeps its exact figures. So does an f32 output.
    const bool screens =
        frame.effort() == Effort::screen && frame.input(v).size() >= 1 << 16 && frame.format(out) != Format::f32;
    const std::vector<Index> firsts = first_chunks(frame.call().batch());
    for_chunks(frame, heads.key_heads, [&](Frame& f, const Stretch& chunk, Index key_head) {
      const Balls queries = f.load(q(chunk.tokens, key_head, all));
      const Index snapshot = firsts[chunk.sequence] + chunk.index;
      Balls products = lower_products(queries, f.load(k(chunk.tokens, key_head, all)));
      if (scales_first) products = products * factor;
      for (Index head = key_head * f[heads.ratio]; head < (key_head + 1) * f[heads.ratio]; ++head) {
        const Balls sums = summed_decays(f, g, chunk.tokens, head);
        const Region target = out(chunk.tokens, head, all);
        const ReadOut terms{f.memory(q(chunk.tokens, key_head, all)),
                            f.memory(h(snapshot, head, all, all)),
                            f.memory(v(chunk.tokens, head, all)),
                            scales_first ? exp(sums) * factor : exp(sums),
                            decayed_triangle(products, sums, 0, score_rounding),
                            scales_first ? Balls::filled(1, 1, 1) : factor};
        f.need_soon({v(chunk.tokens, head, all), target});
        if (head + 1 < f[heads.value_heads]) {
          const Index next = (head + 1) / f[heads.ratio];
          if (next != key_head) f.need_soon({q(chunk.tokens, next, all), k(chunk.tokens, next, all)});
          f.need_soon({h(snapshot, head + 1, all, all)});
        }
        // A sequence's first tile takes the full path, which also shows that zeros would fail.
        if (screens && (head > 0 || chunk.index > 0)) {
          if (const std::optional<Screen> found = screen_rough_read_out(terms, f.memory(target), f.rounding(out))) {
            f.settle(target, *found, {.is_rough = true});
            continue;
          }
        }
        const Balls recalled =
            matrix_product(queries, f.load(h(snapshot, head, all, all)), Transpose::right) * terms.gates;
        const Balls result =
            matrix_product(terms.scores, f.load(v(chunk.tokens, head, all)), Transpose::neither, &recalled);
        f.expect(target, scales_first ? result : result * factor);
      }
    });
  });
}

}  // namespace radiance::ops
