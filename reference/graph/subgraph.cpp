#include "subgraph.hpp"

#include <algorithm>
#include <cmath>

namespace radiance {
namespace {

Box broadcast_from(const Shape& shape, Box box) {
  for (int axis = 0; axis < box.rank; ++axis) {
    if (shape[axis] == 1) box = box.with(axis, {0, 1});
  }
  return box;
}

Box need_of(const Node& node, std::size_t argument, const Shape& shape, const Box& box) {
  const Shape& integers = node.integers;
  const auto whole = [&](const Box& of, Index axis) { return of.with(axis, {0, shape[axis]}); };
  if (node.kind == Kind::reshape) return reshaped_from(shape, node.shape, box);
  if (node.kind == Kind::permute) {
    Box needed = box;
    for (int axis = 0; axis < box.rank; ++axis) needed = needed.with(integers[axis], box[axis]);
    return needed;
  }
  if (node.kind == Kind::slice) {
    const Index first = integers[1] + box.begin[integers[0]] * integers[3];
    const Index reach = (box.count[integers[0]] - 1) * integers[3];
    return box.with(integers[0], {std::min(first, first + reach), std::abs(reach) + 1});
  }
  Box needed = broadcast_from(shape, box);
  for (std::size_t i = 0; node.kind == Kind::gather && argument == 0 && i < integers.size(); ++i)
    needed = whole(needed, integers[i]);
  if (node.kind == Kind::scatter && argument > 0) return whole(needed, integers[0]);
  if (node.kind == Kind::product) return whole(needed, box.rank - 1 - static_cast<Index>(argument));
  return node.kind >= Kind::sum ? whole(needed, box.rank - 1) : needed;
}

// Only their proportions matter, and only roughly.
double cost_per_element(Kind kind) {
  if (is_view(kind)) return 0;
  if (kind == Kind::sin || kind == Kind::cos || kind >= Kind::top_values) return 30;
  return (kind >= Kind::exp && kind <= Kind::softplus) || kind == Kind::softmax ? 4 : 1;
}
constexpr double cost_per_node = 1500;
constexpr double cost_per_row_loaded = 24;
constexpr double cost_per_row_gathered = 100;
constexpr double cost_per_term = 1.0 / 20;

}  // namespace

void for_each_need(const Graph& graph, const Node& node, const Box& box,
                   const std::function<void(std::size_t, const Box&)>& visit) {
  Index first = 0;
  for (std::size_t i = 0; i < node.arguments.size(); ++i) {
    const Shape& shape = graph[node.arguments[i]].shape;
    if (is_elementwise(node.kind) && shape == node.shape) {
      if (box.size() > 0) visit(i, box);
      continue;
    }
    if (node.kind != Kind::concatenate) {
      if (const Box needed = need_of(node, i, shape, box); needed.size() > 0) visit(i, needed);
      continue;
    }
    const Index axis = node.integers[0];
    const Index begin = std::max<Index>(box.begin[axis] - first, 0);
    const Index end = std::min(box[axis].end() - first, shape[axis]);
    if (begin < end) visit(i, box.with(axis, {begin, end - begin}));
    first += shape[axis];
  }
}

Box bounding(const Box& left, const Box& right) {
  Box both = left;
  for (int axis = 0; axis < left.rank; ++axis) {
    both.begin[axis] = std::min(left.begin[axis], right.begin[axis]);
    both.count[axis] = std::max(left[axis].end(), right[axis].end()) - both.begin[axis];
  }
  return both;
}

Subgraph::Subgraph(const Graph& graph, std::vector<Target> roots, const Attentions& attentions, const Sources& source)
    : graph_(graph), roots_(std::move(roots)) {
  std::map<int, int, std::greater<>> step_of;
  for (const Target& root : roots_) step_of[root.node] = 0;
  for (const auto& [node, unused] : step_of) {
    Step& step = steps_.emplace_back(Step{node});
    if (const Block* const block = source(node)) {
      step.is_source = true;
      for (int axis = 0; block->raw != nullptr && axis < block->box.rank; ++axis)
        step.contiguous_axis = block->strides[axis] == 1 && block->box.count[axis] > 1 ? axis : step.contiguous_axis;
      continue;
    }
    if (const auto found = attentions.find(node); found != attentions.end()) {
      step.is_source = true;
      step.attention = &found->second;
      continue;
    }
    step.arguments = graph[node].arguments;
    for (const int argument : step.arguments) step_of.emplace(argument, 0);
  }
  std::ranges::reverse(steps_);
  for (int i = 0; i < std::ssize(steps_); ++i) {
    step_of[steps_[i].node] = i;
    for (int& argument : steps_[i].arguments) steps_[argument = step_of[argument]].last_use = i;
  }
  for (Target& root : roots_) steps_[root.node = step_of[root.node]].last_use = -1;
}

std::pair<int, Box> Subgraph::part_of_root(std::size_t root, const Box& box) const {
  return {roots_[root].node, roots_.size() == 1 ? box : roots_[root].box.with(0, box[0])};
}

Subgraph::Boxes Subgraph::needs(const Box& box) const {
  Boxes boxes(steps_.size());
  for (std::size_t root = 0; root < roots_.size(); ++root) {
    const auto [step, part] = part_of_root(root, box);
    boxes[step] = part;
  }
  for (Index i = std::ssize(steps_) - 1; i >= 0; --i) {
    const Step& step = steps_[i];
    if (!boxes[i] || step.is_source) continue;
    for_each_need(graph_, graph_[step.node], *boxes[i], [&boxes, &step](std::size_t argument, const Box& needed) {
      std::optional<Box>& known = boxes[step.arguments[argument]];
      known = known ? bounding(*known, needed) : needed;
    });
  }
  return boxes;
}

Subgraph::Load Subgraph::load(const Boxes& boxes) const {
  const auto size_of = [&](std::size_t step) { return boxes[step] ? static_cast<double>(boxes[step]->size()) : 0; };
  Load total{size_of(steps_.size() - 1), size_of(steps_.size() - 1)};
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    if (boxes[i] && step.attention != nullptr) {
      const auto [terms, loads] = step.attention->work(*boxes[i]);
      total = {total.cost + terms * cost_per_term + 2 * loads, std::max(total.footprint, size_of(i))};
    }
    if (!boxes[i] || step.is_source) continue;
    const Node& node = graph_[step.node];
    const bool is_product = node.kind == Kind::product;
    const double size =
        node.kind >= Kind::sum && !is_product ? std::max(size_of(i), size_of(step.arguments[0])) : size_of(i);
    const double terms = is_product ? static_cast<double>(graph_[node.arguments[0]].shape.back()) : 0;
    total.cost += cost_per_node + size * (is_product ? 1 + terms * cost_per_term : cost_per_element(node.kind));
    if (node.kind == Kind::gather && !node.shape.empty())
      total.cost += size * cost_per_row_gathered / static_cast<double>(boxes[i]->count[boxes[i]->rank - 1]);
    // What only moves an operand's elements keeps them in their few bits. Whatever uses them counts in full.
    const bool moves = is_view(node.kind) || node.kind == Kind::gather;
    total.footprint = std::max(total.footprint, node.kind == Kind::expand ? 0 : moves ? size / 8 : size);
    for (std::size_t k = 0; k < step.arguments.size(); ++k) {
      const int argument = step.arguments[k];
      if (!boxes[argument] || !(is_product || steps_[argument].is_source) || picks_from(node, k)) continue;
      const Box& box = *boxes[argument];
      const int axis = steps_[argument].contiguous_axis;
      const bool is_cut = axis >= 0 && box.count[axis] < graph_[steps_[argument].node].shape[axis];
      total.cost += size_of(argument) * ((is_product ? 1.5 : 0.5) +
                                         (is_cut ? cost_per_row_loaded / static_cast<double>(box.count[axis]) : 0));
      total.footprint = std::max(total.footprint, size_of(argument) / (is_product ? 4 : 1));
    }
  }
  return total;
}

Subgraph::Cut Subgraph::cut_of(const Box& box, Load whole, const Limits& limits) const {
  if (whole.footprint <= limits.small && whole.cost <= limits.most_cost) return {};
  Cut best;
  double least = HUGE_VAL;
  for (int axis = 0; axis < box.rank && least > 1.02; ++axis) {
    const Span span = box[axis];
    if (span.count < 2) continue;
    const Load first = load(needs(box.with(axis, {span.begin, span.count / 2})));
    const Load second = load(needs(box.with(axis, {span.begin + span.count / 2, span.count - span.count / 2})));
    const double growth = (first.cost + second.cost) / whole.cost;
    const bool must =
        whole.footprint > limits.large && std::min(first.footprint, second.footprint) < 0.9 * whole.footprint;
    if (growth >= least || !(must || growth < (limits.starves_threads(whole) ? 1.15 : limits.growth))) continue;
    least = growth;
    // Where halving repeats next to nothing, more pieces at once save planning.
    const double wanted = std::max(whole.footprint / limits.small, whole.cost / limits.most_cost);
    const double affordable = 1 + (limits.growth - 1) / std::max(growth - 1, 1e-3);
    best = {axis, std::clamp<Index>(static_cast<Index>(std::min(std::ceil(wanted), affordable)), 2, span.count)};
  }
  if (best.pieces <= 2) return best;
  // Halves may share nothing although thirds do, as where query heads share keys.
  const Span span = box[best.axis];
  const Index size = ceil_div(span.count, best.pieces);
  const double share = static_cast<double>(size) / static_cast<double>(span.count);
  if (load(needs(box.with(best.axis, {span.begin, size}))).cost > 1.1 * limits.growth * share * whole.cost)
    best.pieces = 2;
  return best;
}

void Subgraph::for_each_piece(const Box& box, const Limits& limits,
                              const std::function<void(const Box&, const Boxes&)>& visit) const {
  const Boxes boxes = needs(box);
  const Cut cut = cut_of(box, load(boxes), limits);
  if (cut.pieces == 0) return visit(box, boxes);
  const Span span = box[cut.axis];
  const Index even = ceil_div(span.count, cut.pieces);
  const Index size = even >= 32 && round_up(even, 16) < span.count ? round_up(even, 16) : even;
  for (Index first = span.begin; first < span.end(); first += size)
    for_each_piece(box.with(cut.axis, {first, std::min(size, span.end() - first)}), limits, visit);
}

}  // namespace radiance
