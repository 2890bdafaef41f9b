#include "linear_layer.hpp"

namespace radiance {
namespace {

struct LinearLayer {
  Operand x;
  Operand weight;
  std::optional<Operand> bias;
  std::optional<Format> narrowed;  ///< Before the bias.
  Accumulation accumulation;
};

std::optional<LinearLayer> match(const Frame& frame, const Graph& graph, int root) {
  const auto input = [&](int id, std::optional<Kind> view, std::size_t rank) -> std::optional<Operand> {
    if (view && graph[id].kind != view) return std::nullopt;
    const Node& node = graph[view ? graph[id].arguments[0] : id];
    return node.kind == Kind::input && node.shape.size() == rank ? frame.call().op().find_operand(node.name)
                                                                 : std::nullopt;
  };
  LinearLayer layer;
  const Node* node = &graph[root];
  if (node->kind == Kind::add) {
    layer.bias = input(node->arguments[1], Kind::reshape, 1);
    if (!layer.bias || graph[node->arguments[1]].shape != Shape{1, node->shape.back()}) return std::nullopt;
    node = &graph[node->arguments[0]];
  }
  if (layer.bias && node->kind == Kind::round) {
    layer.narrowed = node->format;
    node = &graph[node->arguments[0]];
  }
  if (node->kind != Kind::product || node->is_integer) return std::nullopt;
  const std::optional<Operand> x = input(node->arguments[0], std::nullopt, 2);
  const std::optional<Operand> weight = input(node->arguments[1], Kind::permute, 2);
  if (!x || !weight) return std::nullopt;
  std::tie(layer.x, layer.weight) = std::pair(*x, *weight);
  const auto summation = static_cast<Summation>(node->integers[0]);
  layer.accumulation.exact_on_integers = !frame.uses(step::rdna3);
  if (summation == Summation::narrow_partials) layer.accumulation.partials = node->format;
  if (summation == Summation::narrow_accumulator) layer.accumulation.accumulator = node->format;
  return layer;
}

void expect_tile(Frame& f, const LinearLayer& layer, Operand out, Span tokens, Span features, bool screens) {
  const Region region = out(tokens, features);
  const Balls offsets = layer.bias ? f.load((*layer.bias)(features)) : Balls();
  if (screens) {
    const std::optional<Screen> found =
        screen_rough_dots(f.memory(layer.x(tokens, all)), f.memory(layer.weight(features, all)), offsets,
                          f.observed(region), f.rounding(out));
    if (found) return f.settle(region, *found, {.is_statistical = true, .is_rough = true});
  }
  const Index terms = f.input(layer.x).shape[1];
  LongDot dot(tokens.count, features.count, layer.accumulation);
  for (Index i = 0; i * LongDot::stretch < terms; ++i) {
    const Span inner = piece(i, LongDot::stretch, terms);
    dot.add(f.load(layer.x(tokens, inner)), f.load(layer.weight(features, inner)));
  }
  if (layer.narrowed) {
    const auto finish = [&](const Balls& sums) { return f.narrow(sums, *layer.narrowed) + offsets; };
    return f.expect(region, through_each_radius(dot.total(), finish));
  }
  if (layer.bias) dot.add_term(offsets);
  f.expect(region, dot.total());
}

}  // namespace

bool expect_if_linear_layer(Frame& frame, const Graph& graph, const Output& output) {
  constexpr Index tile_tokens = 64;
  constexpr Index tile_features = 96;
  const std::optional<LinearLayer> layer = match(frame, graph, output.node());
  const Shape& shape = frame.call().output(output.operand())->shape;
  if (!layer || shape != graph[output.node()].shape) return false;
  // A small call gains nothing from a first pass, and keeps its exact figures.
  const bool screens = frame.effort() == Effort::screen && frame.input(layer->weight).size() >= 1 << 18 &&
                       !layer->narrowed && !layer->accumulation.partials && !layer->accumulation.accumulator;
  const Index tiles = ceil_div(shape[1], tile_features);
  frame.parallel(ceil_div(shape[0], tile_tokens) * tiles, [&](Frame& f, Index task) {
    expect_tile(f, *layer, output.operand(), piece(task / tiles, tile_tokens, shape[0]),
                piece(task % tiles, tile_features, shape[1]), screens);
  });
  return true;
}

}  // namespace radiance
