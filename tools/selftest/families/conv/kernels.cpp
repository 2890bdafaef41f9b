// The causal convolution, and the prefill launch that starts with it.
#include "../../kernels/task.hpp"

namespace radiance::selftest {
namespace {

// The sequence's history followed by its new tokens.
Matrix inputs_of(const Task& task, const Array& state, Index history) {
  const Sequence& sequence = task.sequence;
  Matrix inputs(history + sequence.tokens.count, state.shape[1]);
  if (sequence.has_history || task.design.masks_by_multiplying)
    inputs.paste(state[Span{sequence.accepted - 1, history}].read().scaled(sequence.has_history ? 1 : 0), 0, 0);
  inputs.paste(task["x"][sequence.tokens].read(), history, 0);
  return inputs;
}

}  // namespace

Matrix convolve(Task& task, Index slot) {
  const Design& design = task.design;
  const Array state = task["conv_state"][slot].transposed();
  const Matrix weights = task["weight"].read();
  const Matrix bias = task.has("bias") ? task["bias"].read() : Matrix(1, weights.rows);
  const Index history = weights.columns - 1;
  const Index length = task.sequence.tokens.count;
  const Matrix inputs = inputs_of(task, state, history);
  const Format input_format = design.casts_to_state ? state.format : task.dtype;
  const Format product_format = input_format == task["weight"].format ? input_format : Format::f32;
  const bool activates = !task.launch.params.contains("activation") || task.launch.word("activation") == "silu";

  Matrix result(length, weights.rows);
  task.for_chunks([&] {
    const Index first = task.tokens.begin - task.sequence.tokens.begin;
    const Matrix window = task.through(design.window, inputs.block({first, history + task.tokens.count})).transposed();
    const Matrix tile = tabulate(task.tokens.count, weights.rows, [&](Index t, Index c) {
      const float sum = design.conv_dot(
          {weights.row(c), window.row(c) + t, weights.columns, product_format, design.rounding}, bias[c]);
      return activates ? design.math.silu(sum) : sum;
    });
    result.paste(task.through(design.activated, tile), first, 0);
  });

  Roll roll = task.has("num_accepted") ? Roll{1, 0, history - 1 + length} : Roll{length, 0, history};
  if (design.roll != nullptr) design.roll(roll, task);
  state[Span{roll.to, roll.count}].write(inputs.block({roll.from, roll.count}));
  return result;
}

void causal_conv1d(Task& task) {
  const Matrix activated = convolve(task, task.sequence.slot);
  task["out"][task.tokens].write(activated);
}

void gdn_conv_prep(Task& task) {
  const Matrix activated = convolve(task, task.sequence.slot);
  Index channel = 0;
  for (const std::string_view output : {"q", "k", "v"}) {
    for (Index head = 0; head < task.size(output, 1); ++head, channel += task.size(output, 2)) {
      const Matrix part = activated.block(all, {channel, task.size(output, 2)});
      task.of_head(output, head).write(output == "v" ? part : l2_normalized(task, part, task.real("eps")));
    }
  }
  task.for_chunks([&] {
    const Gates gates = gates_of(task);
    task["g"][task.tokens].write(running_sums(task, gates.g));
    task["beta"][task.tokens].write(gates.beta);
  });
}

}  // namespace radiance::selftest
