// The delta rule in chunks: each stage once, as a launch of its own and as part of the whole prefill.
#include "../../kernels/task.hpp"

namespace radiance::selftest {
namespace {

float pair_decay(const Task& task, float to, float from) {
  return task.design.pair_decay != nullptr ? task.design.pair_decay(to, from) : task.design.math.exp(to - from);
}

// Keeps the cells with j <= i + diagonal, each decayed from j to i.
Matrix causal(const Task& task, const Matrix& products, const Matrix& sums, Index diagonal) {
  return tabulate(products.rows, products.columns, [&](Index i, Index j) {
    const bool is_kept = j <= i + diagonal;
    if (!is_kept && !task.design.masks_by_multiplying) return 0.0F;
    return products(i, j) * pair_decay(task, sums[i], sums[j]) * (is_kept ? 1.0F : 0.0F);
  });
}

Matrix mixing_of(const Task& task, const Matrix& keys, const Matrix& beta, const Matrix& sums) {
  const Matrix products = task.product(task.through(task.design.mixing_keys, keys.scaled(beta)), keys);
  return task.through(task.design.mixing, causal(task, products, sums, -1));
}

Matrix inverse_of(const Task& task, const Matrix& mixing) {
  return task.through(task.design.inverse, task.design.solver(mixing));
}

Matrix mixed(const Task& task, const Matrix& inverse, const Matrix& rows) {
  return task.product(inverse, task.through(task.design.operands, rows).transposed());
}

Matrix mixed_keys(const Task& task, const Matrix& inverse, const Matrix& keys, const Matrix& beta, const Matrix& sums) {
  const Matrix written = task.through(task.design.written_keys, keys.scaled(beta));
  return mixed(task, inverse, written.scaled(mapped(sums, task.design.math.exp)));
}

Matrix writes_of(const Task& task, const Matrix& state, const Matrix& w, const Matrix& u) {
  return task.product(w.scaled(-1), task.through(task.design.operands, state), &u);
}

// Carries the state over the chunk.
void advance(const Task& task, Matrix& state, const Matrix& keys, const Matrix& writes, const Matrix& sums) {
  const auto operand = [&](const Matrix& values) { return task.through(task.design.operands, values); };
  const float last = sums[task.tokens.count - 1];
  const Matrix decays = mapped(sums, [&](float sum) { return pair_decay(task, last, sum); });
  const Matrix kept = state.scaled(task.design.math.exp(last));
  const Matrix left = operand(task.design.decays_keys ? writes : writes.scaled(decays));
  const Matrix right = task.design.decays_keys ? operand(keys.scaled(decays)) : keys;
  state = task.through(task.design.chunk_state, task.product(left.transposed(), right.transposed(), &kept));
}

Matrix read_out(const Task& task, const Matrix& queries, const Matrix& keys, const Matrix& writes,
                const Matrix& snapshot, const Matrix& sums) {
  const float early = task.design.scales_scores ? task.real("scale") : 1;
  const float late = task.design.scales_scores ? 1 : task.real("scale");
  const Matrix q = task.through(task.design.read_out_keys, queries);
  const Matrix k = task.through(task.design.read_out_keys, keys);
  const Matrix recalled = task.product(q, snapshot).scaled(mapped(sums, task.design.math.exp).scaled(early));
  const Matrix scores = task.through(task.design.scores, causal(task, task.product(q, k).scaled(early), sums, 0));
  return task.product(scores, writes.transposed(), &recalled).scaled(late);
}

Matrix own(const Task& task, std::string_view operand) { return task.of_head(operand, task.head).read(); }
Matrix given_sums(const Task& task) { return task.through(task.design.sums, own(task, "g")); }
Matrix given_square(const Task& task) { return own(task, "A").block(all, {0, task.tokens.count}); }

// Of the key head that the current value head uses.
Matrix shared(const Task& task, std::string_view operand) {
  return task.of_head(operand, task.design.key_head(task.head, task.size(operand, 1), task.size("g", 1))).read();
}

void write_square(const Task& task, const Matrix& square) {
  task.of_head("out", task.head).write(square.block(all, {0, task.size("out", 2)}));
}

void for_heads_and_chunks(Task& task, std::string_view per_head, const std::function<void()>& visit) {
  for (task.head = 0; task.head < task.size(per_head, 1); ++task.head) task.for_chunks(visit);
}

void for_states(Task& task, const std::function<void(Matrix& state)>& carry) {
  for (task.head = 0; task.head < task.size("g", 1); ++task.head) {
    Matrix state = task.has("initial_state") ? task["initial_state"][task.block][task.head].read()
                                             : Matrix(task.size("final_state", 2), task.size("final_state", 3));
    carry(state);
    task["final_state"][task.block][task.head].write(state);
  }
}

// `height` rows, with zeros after the last token.
HeadInputs prefill_inputs(const Task& task, Index height) {
  const Span rows{0, height};
  return {shared(task, "q").block(rows), shared(task, "k").block(rows), own(task, "v").block(rows),
          own(task, "g").transposed().block(rows), own(task, "beta").transposed().block(rows)};
}

void scan_chunk(const Task& task, Matrix& state, const HeadInputs& in, const Matrix& sums, const Matrix& inverse) {
  const auto handed_on = [&](const Matrix& values) { return task.through(task.design.handed_on, values); };
  const Matrix writes =
      task.design.solves_residuals
          ? mixed(task, inverse,
                  writes_of(task, state, in.k.scaled(mapped(sums, task.design.math.exp)), in.v).scaled(in.beta))
          : writes_of(task, state, handed_on(mixed_keys(task, inverse, in.k, in.beta, sums)),
                      handed_on(mixed(task, inverse, in.v.scaled(in.beta))));
  const Matrix snapshot = task.through(task.design.operands, state);
  advance(task, state, in.k, writes, sums);
  task.of_head("out", task.head)
      .write(read_out(task, in.q, in.k, handed_on(writes), snapshot, sums).block({0, task.tokens.count}));
}

void prefill_chunk(const Task& task, Matrix& state) {
  const HeadInputs in = prefill_inputs(task, task.design.pads_chunks ? task.design.chunk : task.tokens.count);
  const Matrix sums = running_sums(task, in.g);
  scan_chunk(task, state, in, sums, inverse_of(task, mixing_of(task, in.k, in.beta, sums)));
}

void prefill_tokens(const Task& task, Matrix& state) {
  HeadInputs inputs = prefill_inputs(task, task.tokens.count);
  inputs.q = inputs.q.scaled(task.real("scale"));
  for (Index token = 0; token < task.tokens.count; ++token)
    task.of_head("out", task.head)[token].write(recur(task, state, inputs, token));
}

}  // namespace

Matrix running_sums(const Task& task, Matrix values) {
  const Matrix columns = values.transposed();
  const std::vector<float> ones(values.rows, 1);
  for (Index i = 0; i < values.rows; ++i) {
    for (Index j = 0; j < values.columns; ++j) values(i, j) = task.design.dot({columns.row(j), ones.data(), i + 1}, 0);
  }
  return task.through(task.design.sums, std::move(values));
}

void gdn_cumsum(Task& task) {
  task.for_chunks([&] { task["out"][task.tokens].write(running_sums(task, task["g"][task.tokens].read())); });
}

void gdn_kkt(Task& task) {
  for_heads_and_chunks(
      task, "g", [&] { write_square(task, mixing_of(task, shared(task, "k"), own(task, "beta"), given_sums(task))); });
}

void gdn_solve_tril(Task& task) {
  for_heads_and_chunks(task, "A", [&] { write_square(task, inverse_of(task, given_square(task))); });
}

void gdn_wu(Task& task) {
  for_heads_and_chunks(task, "g", [&] {
    const Matrix inverse = given_square(task);
    const Matrix beta = own(task, "beta");
    task.of_head("w", task.head).write(mixed_keys(task, inverse, shared(task, "k"), beta, given_sums(task)));
    task.of_head("u", task.head).write(mixed(task, inverse, own(task, "v").scaled(beta)));
  });
}

void gdn_chunk_h(Task& task) {
  for_states(task, [&](Matrix& state) {
    task.for_chunks([&] {
      task["h"][task.sequence.first_chunk + task.chunk][task.head].write(state);
      const Matrix writes = writes_of(task, state, own(task, "w"), own(task, "u"));
      task.of_head("v_new", task.head).write(writes);
      advance(task, state, shared(task, "k"), writes, given_sums(task));
    });
  });
}

void gdn_chunk_o(Task& task) {
  for_heads_and_chunks(task, "g", [&] {
    const Matrix snapshot = task["h"][task.sequence.first_chunk + task.chunk][task.head].read();
    task.of_head("out", task.head)
        .write(read_out(task, shared(task, "q"), shared(task, "k"), own(task, "v"), snapshot, given_sums(task)));
  });
}

void gdn_kkt_solve(Task& task) {
  for_heads_and_chunks(task, "g", [&] {
    const Span rows{0, task.design.pads_chunks ? task.design.chunk : task.tokens.count};
    const Matrix sums = task.through(task.design.sums, own(task, "g").transposed().block(rows));
    const Matrix mixing =
        mixing_of(task, shared(task, "k").block(rows), own(task, "beta").transposed().block(rows), sums);
    write_square(task, inverse_of(task, mixing).block({0, task.tokens.count}));
  });
}

void gdn_chunk_scan(Task& task) {
  for_states(task, [&](Matrix& state) {
    task.for_chunks([&] {
      const HeadInputs in = prefill_inputs(task, task.tokens.count);
      scan_chunk(task, state, in, task.through(task.design.sums, in.g),
                 task.through(task.design.inverse, given_square(task)));
    });
  });
}

void gdn_prefill(Task& task) {
  for_states(task, [&](Matrix& state) {
    if (task.design.chunk == 0) return prefill_tokens(task, state);
    task.for_chunks([&] { prefill_chunk(task, state); });
  });
}

}  // namespace radiance::selftest
