#include "output.hpp"

#include <algorithm>

namespace radiance {

Output::Output(const Frame& frame, const Graph& graph, const Expectation& expectation)
    : operand_(frame.call().op().find_operand(expectation.output).value()),
      node_(expectation.node),
      origin_(expectation.origin),
      rounding_(frame.rounding(operand_)) {
  Tensor tensor = *frame.call().output(operand_);
  if (is_packed(tensor.format)) {
    tensor.shape.push_back(2);
    tensor.strides.push_back(0);
  }
  const Shape& shape = graph[node_].shape;
  for (Index axis = 0; axis < std::max(tensor.rank(), std::ssize(shape)); ++axis) {
    if (tensor.rank() != std::ssize(shape) || origin_[axis] < 0 || origin_[axis] + shape[axis] > tensor.shape[axis])
      throw std::logic_error("the graph's " + to_string(shape) + " does not fit " + expectation.output);
    tensor = tensor.slice(axis, origin_[axis], shape[axis]);
  }
  values_ = Block::of(tensor);
}

// The first region carries the figures of all.
void Output::settle(Frame& frame, const Box& box, Screen found) const {
  const int last = box.rank - 1;
  const int down = last == 2 && box.count[1] > box.count[0] ? 1 : 0;
  for (Index i = 0; i < (last == 2 ? box.count[1 - down] : 1); ++i) {
    Region region{operand_.id, {}, down, last, box.count[down], box.count[last]};
    for (int axis = 0; axis <= last; ++axis) region.origin[axis] = origin_[axis] + box.begin[axis];
    region.origin[1 - down] += i;
    frame.settle(region, std::exchange(found, {}), {});
  }
}

Block Output::observed(const Box& box) const {
  if (is_packed(values_.format)) throw std::logic_error("a packed output cannot be judged statistically");
  return dense(stored(box));
}

// A region ranges over two axes, so it takes the last two that the block ranges over.
void Output::expect(Frame& frame, const Block& block, double* plausible) const {
  const Box& box = block.box;
  if (const int last = box.rank - 1; is_packed(values_.format) && box.count[last] == 2) {
    for (const Index nibble : {0, 1}) expect(frame, dense(block.part(box.with(last, {nibble, 1}))), nullptr);
    return;
  }
  Region region{.operand = operand_.id};
  Shape outer(box.count.begin(), box.count.begin() + box.rank);
  for (int axis = box.rank - 1; axis >= 0 && region.row_axis < 0; --axis) {
    if (box.count[axis] == 1) continue;
    const bool is_row = region.column_axis >= 0;
    (is_row ? region.row_axis : region.column_axis) = axis;
    (is_row ? region.rows : region.columns) = std::exchange(outer[axis], 1);
  }
  outer.push_back(1);
  Index offset = 0;
  for_each_row(outer, [&](const Shape& index) {
    for (int axis = 0; axis < box.rank; ++axis) region.origin[axis] = origin_[axis] + box.begin[axis] + index[axis];
    const Block part = block.advanced(offset);
    frame.expect(region, {region.rows, region.columns, part.mid, part.radius,
                          plausible != nullptr ? plausible + offset : nullptr});
    offset += region.rows * region.columns;
  });
}

std::vector<Target> targets_of(const std::vector<Output>& outputs) {
  std::vector<Target> targets;
  targets.reserve(outputs.size());
  for (const Output& output : outputs) targets.push_back({output.node(), output.box()});
  return targets;
}

}  // namespace radiance
