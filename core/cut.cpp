#include "radiance/core/cut.hpp"

#include <algorithm>

#include "radiance/core/error.hpp"
#include "radiance/core/structure.hpp"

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

Tensor renumbered(const Tensor& indices, const Cut& cut, Axis axis) {
  const std::vector<Index>& kept = cut.kept.at(axis.id);
  std::vector<double> values = indices.values();
  for (double& value : values) {
    const auto found =
        std::ranges::lower_bound(kept, value, {}, [](Index position) { return static_cast<double>(position); });
    const bool stays = found != kept.end() && static_cast<double>(*found) == value;
    if (!stays && !cut.lost.contains(axis.id)) throw InputError("the cut drops a position that an index names");
    value = static_cast<double>(stays ? found - kept.begin() : cut.lost.at(axis.id));
  }
  return Tensor::from_values(indices.format, indices.shape, values);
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

Cut cut_batch(const Call& call, const Portion& portion) {
  Cut cut;
  for (const auto& structure : call.op().structures) structure->cut(call, portion, cut);
  return cut;
}

std::vector<Carry> carries_of(const Op& op) {
  std::vector<Carry> carries;
  for (const auto& structure : op.structures) std::ranges::copy(structure->carries(op), std::back_inserter(carries));
  return carries;
}

void resume(const Call& head, const Tensors& reached, Capture& rest) {
  const Op& op = head.op();
  for (const auto& [before, after] : carries_of(op)) rest.inputs[op[before].name] = reached.at(op[after].name);
  for (const auto& structure : op.structures) structure->resume(head, rest);
}

Tensors apply(const Call& call, const Cut& cut, const Tensors& tensors) {
  Tensors result;
  for (const auto& [name, tensor] : tensors) {
    const Operand operand = call.op().find_operand(name).value();
    Tensor& part = result[name] =
        cut.indices.contains(name) ? cut.indices.at(name) : gather(tensor, call.form(operand), cut.kept);
    const std::optional<Axis> indexed = call.op()[operand].indexes;
    if (indexed && cut.kept.contains(indexed->id)) part = renumbered(part, cut, *indexed);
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
