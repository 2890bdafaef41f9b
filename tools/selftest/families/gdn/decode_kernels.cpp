// The delta rule, token by token.
#include "../../kernels/task.hpp"

namespace radiance::selftest {
namespace {

std::optional<Index> destination(const Task& task, Index token) {
  const Array slots = task["slot"][task.block];
  std::optional<Index> slot;
  if (slots.rank == 1) slot = slots[token].integer();
  if (slots.rank == 0 && token + 1 == task.tokens.count) slot = task.sequence.slot;
  if (slot == task.launch.integer("null_slot")) slot.reset();
  if (task.design.destination != nullptr) task.design.destination(slot, task);
  return slot;
}

// `source` gives the q, k or v of one head.
void decode(Task& task, Index key_heads, const std::function<Matrix(std::string_view operand, Index head)>& source) {
  const Gates gates = gates_of(task);
  const auto unit = [&](const Matrix& rows) {
    return task.launch.word("l2norm") == "1" ? l2_normalized(task, rows, task.real("eps")) : rows;
  };
  for (task.head = 0; task.head < gates.g.columns; ++task.head) {
    const Index key_head = task.design.key_head(task.head, key_heads, gates.g.columns);
    const HeadInputs inputs{unit(source("q", key_head)).scaled(task.real("scale")), unit(source("k", key_head)),
                            source("v", task.head), gates.g.block(all, {task.head, 1}),
                            gates.beta.block(all, {task.head, 1})};
    Matrix state = task["state"][task.sequence.slot][task.head].read();
    for (Index token = 0; token < task.tokens.count; ++token) {
      Matrix out = recur(task, state, inputs, token);
      if (task.has("z")) {
        out = gated_norm(task, out, task["norm_weight"].read(), task.of_head("z", task.head)[token].read(),
                         task.real("norm_eps"), task.launch.word("norm_activation"));
      }
      task.of_head("out", task.head)[token].write(out);
      if (const std::optional<Index> slot = destination(task, token)) task["state"][*slot][task.head].write(state);
    }
  }
}

}  // namespace

Matrix recur(const Task& task, Matrix& state, const HeadInputs& inputs, Index token) {
  const Recurrence form = task.design.recurrence;
  const auto dot = [&](const float* left, const float* right) {
    return task.design.dot({left, right, state.columns}, 0);
  };
  const float* const query = inputs.q.row(token);
  const float* const key = inputs.k.row(token);
  const float decay = task.design.math.exp(inputs.g[token]);
  const bool recalls_early = form == Recurrence::decay_the_recall || form == Recurrence::recall_before_decay;
  Matrix out(1, state.rows);
  for (Index i = 0; i < state.rows; ++i) {
    float* const row = &state(i, 0);
    float recalled = recalls_early ? dot(row, key) * (form == Recurrence::decay_the_recall ? decay : 1) : 0;
    for (Index j = 0; j < state.columns; ++j) row[j] *= decay;
    if (!recalls_early) recalled = dot(row, key);
    const float update = (inputs.v(token, i) - recalled) * inputs.beta[token];
    if (form == Recurrence::expand_the_output) out[i] = dot(row, query) + update * dot(key, query);
    for (Index j = 0; j < state.columns; ++j) row[j] += update * key[j];
    if (form != Recurrence::expand_the_output) out[i] = dot(row, query);
  }
  state = task.through(task.design.token_state, std::move(state));
  return out;
}

void gdn_decode(Task& task) {
  decode(task, task.size("k", 1),
         [&](std::string_view operand, Index head) { return task.of_head(operand, head).read(); });
}

void gdn_fused_update(Task& task) {
  const Matrix activated = convolve(task, task["conv_slot"][task.block].integer());
  const Index value_size = task.size("state", 2);
  const Index key_size = task.size("state", 3);
  const Index key_channels = (activated.columns - task.size("state", 1) * value_size) / 2;
  decode(task, key_channels / key_size, [&](std::string_view operand, Index head) {
    if (operand == "v") return activated.block(all, {2 * key_channels + head * value_size, value_size});
    return activated.block(all, {(operand == "k" ? key_channels : 0) + head * key_size, key_size});
  });
}

}  // namespace radiance::selftest
