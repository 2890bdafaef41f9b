// The gates and the norms.
#include "../../kernels/task.hpp"

namespace radiance::selftest {
namespace {

Matrix normalized(const Task& task, const Matrix& given, Index count, float eps) {
  const Design& design = task.design;
  const Matrix rows = task.through(design.norm_input, given);
  const Matrix factors = tabulate(rows.rows, 1, [&](Index i, Index) {
    const float squares = design.dot({rows.row(i), rows.row(i), rows.columns, task.dtype}, 0);
    return design.inverse_norm != nullptr ? design.inverse_norm(squares, static_cast<float>(count), eps)
                                          : design.math.rsqrt(squares / static_cast<float>(count) + eps);
  });
  return task.through(design.normalized, rows.scaled(factors));
}

}  // namespace

Matrix l2_normalized(const Task& task, const Matrix& rows, float eps) { return normalized(task, rows, 1, eps); }

Gates gates_of(const Task& task) {
  const Math& math = task.design.math;
  const Matrix a = task["a"][task.tokens].read();
  const Matrix bias = task["dt_bias"].read();
  const Matrix rates = mapped(task["A_log"].read(), math.exp);
  const Matrix inputs = task.through(task.design.gate_input,
                                     tabulate(a.rows, a.columns, [&](Index t, Index h) { return a(t, h) + bias[h]; }));
  return {tabulate(a.rows, a.columns, [&](Index t, Index h) { return -rates[h] * math.softplus(inputs(t, h)); }),
          task.through(task.design.beta, mapped(task["b"][task.tokens].read(), math.sigmoid))};
}

void gdn_gating(Task& task) {
  const Gates gates = gates_of(task);
  task["g"][task.tokens].write(gates.g);
  task["beta"][task.tokens].write(gates.beta);
}

void l2norm(Task& task) {
  task["out"][task.tokens].write(l2_normalized(task, task["x"][task.tokens].read(), task.real("eps")));
}

Matrix gated_norm(const Task& task, const Matrix& rows, const Matrix& weights, const Matrix& z, float eps,
                  const std::string& activation) {
  const Matrix unit = normalized(task, rows, weights.columns, eps);
  const Matrix gates = mapped(z, activation == "silu" ? task.design.math.silu : task.design.math.sigmoid);
  const Matrix weighted =
      task.through(task.design.weighted,
                   tabulate(rows.rows, rows.columns, [&](Index i, Index j) { return unit(i, j) * weights[j]; }));
  return tabulate(rows.rows, rows.columns, [&](Index i, Index j) { return weighted(i, j) * gates(i, j); });
}

void gated_rmsnorm(Task& task) {
  task["out"][task.tokens].write(gated_norm(task, task["x"][task.tokens].read(), task["weight"].read(),
                                            task["z"][task.tokens].read(), task.real("eps"),
                                            task.launch.word("activation")));
}

}  // namespace radiance::selftest
