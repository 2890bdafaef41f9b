#include "radiance/golden/cut.hpp"

#include <algorithm>
#include <set>

#include "radiance/core/error.hpp"

namespace radiance {
namespace {

void append(std::vector<Index>& positions, Index begin, Index end) {
  for (Index position = begin; position < end; ++position) positions.push_back(position);
}

std::vector<Span> runs_kept(const Kept& kept, Axis axis, Index size) {
  return kept.contains(axis.id) ? runs_of(kept.at(axis.id)) : std::vector<Span>{{0, size}};
}

Sizes with_size(const Op& op, Sizes sizes, Axis changed, Index size) {
  sizes.values[changed.id] = size;
  for (std::size_t id = 0; id < op.axes.size(); ++id) {
    if (op.axes[id].formula) sizes.values[id] = op.axes[id].formula(sizes);
  }
  return sizes;
}

// The positions of a packed axis whose every coordinate stays.
std::vector<Index> kept_of_parts(const AxisSpec& packed, const Sizes& sizes, const Kept& kept) {
  std::vector<Index> positions;
  Index offset = 0;
  for (const std::vector<Axis>& part : packed.parts) {
    std::vector<Index> within{0};
    for (const Axis axis : part) {
      std::vector<Index> finer;
      for (const Index outer : within) {
        for (const Span run : runs_kept(kept, axis, sizes[axis])) {
          append(finer, outer * sizes[axis] + run.begin, outer * sizes[axis] + run.end());
        }
      }
      within = std::move(finer);
    }
    for (const Index position : within) positions.push_back(offset + position);
    offset += element_count(shape_of({part}, sizes));
  }
  return positions;
}

int axis_of_kind(const Op& op, AxisKind kind) {
  return static_cast<int>(std::ranges::find(op.axes, kind, &AxisSpec::kind) - op.axes.begin());
}

std::optional<Index> new_position(const std::vector<Index>& kept, Index old) {
  const auto found = std::ranges::lower_bound(kept, old);
  return found != kept.end() && *found == old ? std::optional(found - kept.begin()) : std::nullopt;
}

void copy_runs(const Tensor& source, const Tensor& destination, const std::vector<std::vector<Span>>& runs,
               Index axis) {
  if (axis == source.rank()) return copy_elements(source, destination);
  Index position = 0;
  for (const Span run : runs[axis]) {
    copy_runs(source.slice(axis, run.begin, run.count), destination.slice(axis, position, run.count), runs, axis + 1);
    position += run.count;
  }
}

Tensor gather(const Tensor& tensor, const Form& form, const Kept& kept) {
  Shape shape = tensor.shape;
  std::vector<std::vector<Span>> runs;
  for (Index axis = 0; axis < tensor.rank(); ++axis) {
    shape[axis] = 0;
    for (const Span run : runs.emplace_back(runs_kept(kept, form.axes[axis], tensor.shape[axis]))) {
      if (run.begin < 0 || run.end() > tensor.shape[axis]) throw InputError("the cut leaves its operand");
      shape[axis] += run.count;
    }
  }
  Tensor result = Tensor::allocate(tensor.format, shape);
  copy_runs(tensor, result, runs, 0);
  return result;
}

// Keeps the slots of one pool that the sequences use, and renumbers the operand that selects them.
void cut_pool(const Call& call, Operand pool, Span sequences, const std::optional<Place>& stray, Cut& cut) {
  const Operand selector = call.op()[pool].slots;
  const Tensor& slots = *call.input(selector);
  const Index null_slot = parse_integer(call.param_or("null_slot", "0"), "null_slot");
  const Index columns = slots.rank() == 1 ? 1 : slots.shape[1];
  std::set<Index> used;
  if (null_slot >= 0 && null_slot < call.input(pool)->shape[0]) used.insert(null_slot);
  if (stray && stray->operand.id == pool.id) used.insert(stray->index[0]);
  for (Index n = sequences.begin; n < sequences.end(); ++n) {
    const Sequence& sequence = call.batch().sequences[n];
    for (Index column = 0; sequence.live() && column < columns; ++column) {
      const Index slot = source_slot(slots, n, column + 1);
      if (slot != null_slot && (column < sequence.tokens.count || column == sequence.accepted - 1)) used.insert(slot);
    }
  }
  const std::vector<Index>& kept = cut.kept[call.form(pool).axes[0].id] = {used.begin(), used.end()};
  const Index new_null = new_position(kept, null_slot).value_or(null_slot);
  cut.params["null_slot"] = std::to_string(new_null);
  const Tensor selected = slots.slice(0, sequences.begin, sequences.count);
  std::vector<double> renumbered;
  for (Index n = sequences.begin; n < sequences.end(); ++n) {
    for (Index column = 0; column < columns; ++column) {
      renumbered.push_back(
          static_cast<double>(new_position(kept, source_slot(slots, n, column + 1)).value_or(new_null)));
    }
  }
  cut.indices[call.op()[selector].name] = Tensor::from_values(slots.format, selected.shape, renumbered);
}

}  // namespace

std::vector<Span> runs_of(const std::vector<Index>& positions) {
  std::vector<Span> runs;
  for (const Index position : positions) {
    if (runs.empty() || runs.back().end() != position) runs.push_back({position, 0});
    ++runs.back().count;
  }
  return runs;
}

Cut cut_axis(const Call& call, Axis axis, Span window) {
  const Op& op = call.op();
  // Unless a derived axis lists its parts, its formula is taken as the offset at which each position's share begins.
  const Sizes head = with_size(op, call.sizes(), axis, 0);
  const Sizes begin = with_size(op, call.sizes(), axis, window.begin);
  const Sizes end = with_size(op, call.sizes(), axis, window.end());
  Cut cut;
  for (int id = 0; id < std::ssize(op.axes); ++id) {
    if (head.values[id] == call.sizes().values[id]) continue;
    if (!op.axes[id].parts.empty()) {
      cut.kept[id] = kept_of_parts(op.axes[id], call.sizes(), cut.kept);
      continue;
    }
    append(cut.kept[id], 0, head.values[id]);
    append(cut.kept[id], begin.values[id], end.values[id]);
  }
  return cut;
}

Cut cut_batch(const Call& call, Span sequences, Span tokens, const std::optional<Place>& stray) {
  const Op& op = call.op();
  const Batch& batch = call.batch();
  Cut cut;
  append(cut.kept[axis_of_kind(op, AxisKind::sequences)], sequences.begin, sequences.end());
  const int token_axis = axis_of_kind(op, AxisKind::tokens);
  std::vector<Index>& rows = cut.kept[token_axis];
  std::vector<Index> chunks;
  std::vector<double> boundaries{0};
  for (const Sequence& sequence : std::span(batch.sequences).subspan(sequences.begin, sequences.count)) {
    const Index end = tokens.count < 0 ? sequence.tokens.count : std::min(tokens.end(), sequence.tokens.count);
    append(rows, sequence.tokens.begin + tokens.begin, sequence.tokens.begin + end);
    boundaries.push_back(static_cast<double>(rows.size()));
    if (const Index chunk = op.batch->chunk; chunk > 0) {
      append(chunks, sequence.first_chunk + tokens.begin / chunk, sequence.first_chunk + ceil_div(end, chunk));
    }
  }
  if (const int id = axis_of_kind(op, AxisKind::chunks); id < std::ssize(op.axes)) cut.kept[id] = chunks;
  Index pad_row = batch.sequences.empty() ? 0 : batch.sequences.back().tokens.end();
  if (stray && call.form(stray->operand).axes[0].id == token_axis) pad_row = std::max(pad_row, stray->index[0]);
  if (pad_row < call.sizes().values[token_axis]) rows.push_back(pad_row);
  for (int id = 0; id < std::ssize(op.operands); ++id) {
    const OperandSpec& spec = op.operands[id];
    if (spec.is_pool()) cut_pool(call, {id}, sequences, stray, cut);
    if (spec.role == Role::cu_seqlens && call.input({id}) != nullptr) {
      cut.indices[spec.name] = Tensor::from_values(call.input({id})->format, {sequences.count + 1}, boundaries);
    }
  }
  return cut;
}

Tensors apply(const Call& call, const Cut& cut, const Tensors& tensors) {
  Tensors result;
  for (const auto& [name, tensor] : tensors) {
    const Form& form = call.form(call.op().find_operand(name).value());
    result[name] = cut.indices.contains(name) ? cut.indices.at(name) : gather(tensor, form, cut.kept);
  }
  return result;
}

Capture apply(const Call& call, const Cut& cut) {
  Capture capture = call.capture();
  // Strides that were dense say "dense", not a pitch worth keeping.
  std::erase_if(capture.strides, [&](const auto& entry) {
    const Tensors& group = capture.inputs.contains(entry.first) ? capture.inputs : capture.outputs;
    return !group.contains(entry.first) || entry.second == dense_strides(group.at(entry.first).shape);
  });
  capture.inputs = apply(call, cut, capture.inputs);
  capture.outputs = apply(call, cut, capture.outputs);
  for (const auto& [name, value] : cut.params) capture.params[name] = value;
  for (auto& [name, rest] : capture.pool_rests) {
    const auto kept = cut.kept.find(call.form(call.op().find_operand(name).value()).axes[0].id);
    if (kept == cut.kept.end()) continue;
    std::vector<Index> original;
    for (const Index slot : kept->second) original.push_back(rest.kept_slots.at(slot));
    rest.kept_slots = original;
  }
  return capture;
}

}  // namespace radiance
