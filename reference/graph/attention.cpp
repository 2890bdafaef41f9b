#include "attention.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "subgraph.hpp"

namespace radiance {
namespace {

using Use = RoughAttention::Use;

// With fewer, the first pass's radius would be narrower than the plausible one.
constexpr Index fewest_keys = 64;

// A first pass reads its inputs again for each tile, so they must be cheap.
bool reduces(const Graph& graph, const std::vector<int>& roots) {
  std::set<int, std::greater<>> nodes(roots.begin(), roots.end());
  for (const int id : nodes) {
    if (graph[id].kind >= Kind::sum) return true;
    nodes.insert(graph[id].arguments.begin(), graph[id].arguments.end());
  }
  return false;
}

bool keeps_rows(const Graph& graph, const Node& node) {
  if (node.kind != Kind::reshape && node.kind != Kind::expand) return false;
  const Shape& from = graph[node.arguments[0]].shape;
  return !from.empty() && from.back() == node.shape.back() && element_count(from) == element_count(node.shape);
}

double squared_loss(const Node& node) {
  return node.is_scaled ? std::pow(std::max(node.number, ulp(node.format, 1) / 2), 2) : 0;
}

// The rounding by which a node changes its first argument: its own, or that in a factor may_round(y) / y.
const Node* rounding_in(const Graph& graph, const Node& node) {
  if (node.kind != Kind::multiply) return node.kind == Kind::may_round ? &node : nullptr;
  const Node* factor = &graph[node.arguments[1]];
  while (is_view(factor->kind)) factor = &graph[factor->arguments[0]];
  if (factor->kind != Kind::divide || graph[node.arguments[0]].shape != node.shape) return nullptr;
  const Node& rounded = graph[factor->arguments[0]];
  return rounded.kind == Kind::may_round && rounded.arguments[0] == factor->arguments[1] ? &rounded : nullptr;
}

}  // namespace

std::optional<Attention> Attention::match(const Graph& graph, int root) {
  if (graph[root].kind != Kind::product) return std::nullopt;
  const int weights = graph[root].arguments[0];
  const Shape& shape = graph[weights].shape;
  if (shape.back() < fewest_keys || !std::equal(shape.begin(), shape.end() - 1, graph[root].shape.begin()))
    return std::nullopt;
  Attention attention(graph, root);
  std::optional<int> found = attention.past_weights(weights);
  found = found ? attention.past_scores(*found) : found;
  // Beside a rounding to 16 bits, an error of f32 is nothing.
  if (!found || graph[*found].shape != shape || graph[*found].is_integer || attention.pass_.weight_loss < 0x1p-24)
    return std::nullopt;
  attention.scores_ = *found;
  if (graph[attention.inputs()[0]].shape.back() == 0 || reduces(graph, attention.inputs())) return std::nullopt;
  return attention;
}

std::optional<double> Attention::constant_of(int id) const {
  while (is_view(node(id).kind) || node(id).kind == Kind::may_round) id = node(id).arguments[0];
  return node(id).kind == Kind::constant ? std::optional(node(id).number) : std::nullopt;
}

std::optional<int> Attention::past_weights(int id) {
  for (; rounding_in(*graph_, node(id)) != nullptr || keeps_rows(*graph_, node(id)); id = node(id).arguments[0]) {
    if (const Node* rounding = rounding_in(*graph_, node(id))) pass_.weight_loss += squared_loss(*rounding);
  }
  return node(id).kind == Kind::softmax ? std::optional(node(id).arguments[0]) : std::nullopt;
}

// The argument of the sigmoid in 2 sigmoid(x) - 1.
std::optional<int> Attention::past_tanh(int id) const {
  for (const auto& [kind, number] : {std::pair{Kind::add, -1.0}, {Kind::multiply, 2.0}}) {
    if (node(id).kind != kind || constant_of(node(id).arguments[1]) != number) return std::nullopt;
    id = node(id).arguments[0];
  }
  return node(id).kind == Kind::sigmoid ? std::optional(node(id).arguments[0]) : std::nullopt;
}

std::optional<int> Attention::past_scores(int id) {
  bool has_factor = false;
  while (node(id).kind != Kind::product) {
    if (const std::optional<int> inner = past_tanh(id); inner && has_factor && pass_.cap == 0 && pass_.factor != 0) {
      pass_.cap = std::exchange(pass_.factor, 1);
      pass_.score_loss = 0;
      if (node(*inner).shape != node(id).shape) return std::nullopt;
      id = *inner;
      continue;
    }
    const Node& step = node(id);
    const std::vector<int>& of = step.arguments;
    std::size_t next = 0;
    if (step.kind == Kind::may_round) {
      pass_.score_loss += squared_loss(step);
    } else if (step.kind == Kind::multiply || step.kind == Kind::divide) {
      next = step.kind == Kind::multiply && constant_of(of[0]) ? 1 : 0;
      const std::optional<double> factor = constant_of(of[1 - next]);
      if (!factor) return std::nullopt;
      pass_.factor *= step.kind == Kind::multiply ? *factor : 1 / *factor;
      has_factor = true;
    } else if (step.kind == Kind::add && !has_factor) {
      masks_.push_back({Use::adds, of[1], id});
      pass_.score_loss = 0;  // Later roundings are of another value.
    } else if (step.kind == Kind::select && !has_factor) {
      next = constant_of(of[2]) == -HUGE_VAL ? 1 : 2;
      if (constant_of(of[3 - next]) != -HUGE_VAL) return std::nullopt;
      masks_.push_back({next == 1 ? Use::shows : Use::hides, of[0], id});
    } else if (!keeps_rows(*graph_, step)) {
      return std::nullopt;
    }
    if (!is_view(step.kind) && node(of[next]).shape != step.shape) return std::nullopt;
    id = of[next];
  }
  std::ranges::reverse(masks_);
  return id;
}

std::vector<int> Attention::inputs() const {
  std::vector<int> nodes{node(scores_).arguments[0], node(scores_).arguments[1], node(root_).arguments[1]};
  for (const Mask& mask : masks_) nodes.push_back(mask.node);
  return nodes;
}

std::pair<double, double> Attention::work(const Box& box) const {
  const int last = box.rank - 1;
  const Index channels = node(node(scores_).arguments[0]).shape.back() + box.count[last];
  const auto loads = static_cast<double>(box.with(last, {0, channels}).with(last - 1, {0, 1}).size()) *
                     static_cast<double>(node(scores_).shape.back());
  return {loads * static_cast<double>(box.count[last - 1]), loads};
}

RoughAttention::Mask Attention::load(const Mask& mask, const Box& scores, const Fetch& fetch) const {
  const Shape& shape = node(mask.masked).shape;
  const Shape& flat = node(scores_).shape;
  const Box box = reshaped_from(shape, flat, scores);
  Box needed = box;
  for (int axis = 0; axis < box.rank; ++axis)
    needed = node(mask.node).shape[axis] == 1 ? needed.with(axis, {0, 1}) : needed;
  Block values = Block::allocate(needed, true);
  fetch(mask.node, needed, [&](const Block& piece) {
    const Block known = loaded(piece);
    if (known.radius != nullptr && mask.use != Use::adds) throw UnfitForFirstPass();
    copy(known, values.part(piece.box));
  });
  const int last = box.rank - 1;
  values = dense(view({.kind = Kind::expand}, {}, values, needed.with(last, box[last])));
  Index first = 0;
  for (int axis = 0; axis + 1 < scores.rank; ++axis) first = first * flat[axis] + scores.begin[axis];
  std::vector<Index> offsets(scores.count[scores.rank - 2]);
  for (Index row = 0; row < std::ssize(offsets); ++row) {
    for (Index axis = last - 1, rest = first + row; axis >= 0; rest /= shape[axis--])
      offsets[row] += needed.count[axis] > 1 ? (rest % shape[axis] - needed.begin[axis]) * values.strides[axis] : 0;
  }
  return {mask.use, values, offsets};
}

Block Attention::evaluate(const Box& box, const Fetch& fetch) const {
  const int last = box.rank - 1;
  const Block result = Block::allocate(box);
  const std::vector<int> nodes = inputs();
  RoughAttention pass = pass_;
  pass.queries = std::bind_front(std::cref(fetch), nodes[0]);
  pass.keys = std::bind_front(std::cref(fetch), nodes[1]);
  pass.values = std::bind_front(std::cref(fetch), nodes[2]);
  Shape matrices(box.count.begin(), box.count.begin() + last - 1);
  matrices.push_back(1);
  for_each_row(matrices, [&](const Shape& index) {
    Box one = box;
    for (int axis = 0; axis + 1 < last; ++axis) one = one.with(axis, {box.begin[axis] + index[axis], 1});
    const Box scores = one.with(last, {0, node(scores_).shape.back()});
    for_each_need(*graph_, node(scores_), scores,
                  [&](std::size_t side, const Box& needed) { (side == 0 ? pass.query_box : pass.key_box) = needed; });
    for_each_need(*graph_, node(root_), one, [&](std::size_t, const Box& needed) { pass.value_box = needed; });
    pass.masks = [&](Span keys) {
      std::vector<RoughAttention::Mask> masks;
      masks.reserve(masks_.size());
      for (const Mask& mask : masks_) masks.push_back(load(mask, scores.with(last, keys), fetch));
      return masks;
    };
    if (!pass.evaluate(result.part(one))) throw UnfitForFirstPass();
  });
  return result;
}

}  // namespace radiance
