#include "evaluator.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <mutex>
#include <ranges>
#include <set>

namespace radiance {
namespace {

constexpr Subgraph::Limits strip_limits{.small = 1 << 14, .large = 1 << 15, .growth = 1.2, .most_cost = HUGE_VAL};
// Attention takes its inputs in pieces that fit the cache already.
constexpr Subgraph::Limits piece_limits{.small = 1 << 16, .large = 1 << 17, .growth = 1.2, .most_cost = HUGE_VAL};
constexpr double bytes_per_element = 3 * sizeof(double);

const Tensor& tensor_of(const Graph& graph, const Call& call, const Node& node) {
  const auto constant = graph.constants.find(node.name);
  if (node.kind == Kind::given) return call.capture().outputs.at(node.name);
  return constant != graph.constants.end() ? constant->second : call.capture().inputs.at(node.name);
}

Block decoded(const Dequantised& matrix, const Box& box) {
  const Tensor values = matrix.values(box[0], box[1]);
  Block block = loaded(Block::of(values));
  block.box = box;
  return block;
}

bool is_rounded_by(int probe, int id, const Node& node) {
  return probe == 0 || node.is_scaled || Random(probe).fork(id).uniform() >= 0.25;
}

// A probe rounds as a kernel does: at a scale of its own where one can, and now and then not at all. The first rounds
// everywhere and at no other scale, as the function itself does.
Block as_probe(int probe, int id, const Node& node, const Block& argument, const Block& result) {
  Random random = Random(probe).fork(id);
  if (node.kind != Kind::may_round) return drawn_from(result, random.bits());
  const double phase = random.uniform();
  if (!is_rounded_by(probe, id, node)) return drawn_from(argument, random.bits());
  return rounded_at_scale(argument, node, probe > 0 && node.is_scaled ? std::exp2(-phase) : 1);
}

}  // namespace

std::optional<Block> stored_view(const Graph& graph, const Call& call, int id) {
  std::vector<int> views;
  for (; is_view(graph[id].kind); id = graph[id].arguments[0]) views.push_back(id);
  if (graph[id].kind > Kind::given || graph.dequantised.contains(graph[id].name)) return std::nullopt;
  Block block = Block::of(tensor_of(graph, call, graph[id]));
  for (const int each : std::views::reverse(views)) {
    const Node& node = graph[each];
    const Shape& from = graph[node.arguments[0]].shape;
    const Box whole = Box::whole(node.shape);
    if (whole.size() == 0 || !is_free_view(node, from, block)) return std::nullopt;
    for_each_need(graph, node, whole,
                  [&](std::size_t, const Box& part) { block = view(node, from, block.part(part), whole); });
  }
  return block;
}

// How the tiles of one node are evaluated.
class Evaluator::Stage {
 public:
  Stage(const Evaluator& evaluator, int root)
      : evaluator_(evaluator), graph_(evaluator.graph_), all_(evaluator.subgraph_of(root)) {
    const std::set<int> held = nodes_to_hold();
    const auto add_segment = [&](int node, bool computes_it) {
      static const Block in_the_tile;
      const Subgraph& segment = segments_.emplace_back(graph_, node, evaluator.attentions_, [&](int other) {
        return held.contains(other) && !(computes_it && other == node) ? &in_the_tile : evaluator.at_hand(other);
      });
      for (const Subgraph::Step& step : segment.steps()) {
        if (step.is_source && held.contains(step.node)) last_segments_[step.node] = segments_.size() - 1;
      }
    };
    for (std::size_t i = 0; i < all_.steps().size(); ++i) {
      const int node = all_.steps()[i].node;
      if (all_.steps()[i].attention != nullptr) attention_steps_.push_back(i);
      if (!held.contains(node)) continue;
      held_steps_.push_back(i);
      if (graph_[node].kind != Kind::product) add_segment(node, true);
      for (int side = 1; side >= 0 && graph_[node].kind == Kind::product; --side)
        add_segment(graph_[node].arguments[side], false);
    }
    add_segment(root, false);
  }

  const Subgraph& all() const { return all_; }

  void run(const Box& tile, const std::function<void(const Block&)>& take,
           const Subgraph::Limits& limits = strip_limits) const {
    const Subgraph::Boxes boxes = holds_nothing() ? Subgraph::Boxes() : all_.needs(tile);
    std::map<int, Held> held;
    for (const std::size_t step : attention_steps_) {
      const Subgraph::Step& fused = all_.steps()[step];
      if (const std::optional<Box>& box = boxes[step])
        held[fused.node].block = fused.attention->evaluate(*box, std::bind_front(&Stage::fetch, this));
    }
    std::size_t segment = 0;
    for (const std::size_t step : held_steps_) {
      const int node = all_.steps()[step].node;
      if (const std::optional<Box>& box = boxes[step]) held[node] = hold(node, *box, segment, held);
      const std::size_t first = std::exchange(segment, segment + (graph_[node].kind == Kind::product ? 2 : 1));
      for (std::size_t done = first; done < segment; ++done) {
        for (const Subgraph::Step& used : segments_[done].steps()) {
          const auto last = last_segments_.find(used.node);
          if (used.is_source && last != last_segments_.end() && last->second == done) held.erase(used.node);
        }
      }
    }
    in_strips(segments_.back(), tile, held, take, limits);
  }

  bool holds_nothing() const { return held_steps_.empty() && attention_steps_.empty(); }

  /// Of several roots that hold nothing.
  void run_joined(const Subgraph& joined, const Box& rows, const std::function<void(Index, const Block&)>& take) const {
    for_each_strip(joined, rows, {}, strip_limits, [&](const Box& strip, std::vector<Block>& blocks) {
      for (Index target = 0; target < std::ssize(evaluator_.targets_); ++target) {
        const auto [step, part] = joined.part_of_root(target, strip);
        take(target, blocks[step].part(part));
      }
      std::ranges::fill(blocks, Block());
    });
  }

 private:
  struct Held {
    Block block;
    std::unique_ptr<BlockProduct> product;
  };

  void fetch(int node, const Box& box, const std::function<void(const Block&)>& take) const {
    if (const Block* const ready = evaluator_.at_hand(node)) return take(ready->part(box));
    evaluator_.attention_inputs_.at(node)->run(box, take, piece_limits);
  }

  // Products, and whatever more than one segment would otherwise compute.
  std::set<int> nodes_to_hold() const {
    constexpr int none = -1;
    constexpr int several = -2;
    const std::vector<Subgraph::Step>& steps = all_.steps();
    std::vector<int> segment_of(steps.size(), none);
    int segments = segment_of.back() = 0;
    std::set<int> held;
    for (Index i = std::ssize(steps) - 1; i >= 0; --i) {
      const Kind kind = graph_[steps[i].node].kind;
      if (steps[i].is_source || kind <= Kind::positions) continue;
      if (kind == Kind::product || (segment_of[i] == several && !is_view(kind))) {
        held.insert(steps[i].node);
        segment_of[i] = ++segments;
      }
      for (const int argument : steps[i].arguments) {
        const int own = kind == Kind::product ? ++segments : segment_of[i];
        segment_of[argument] = segment_of[argument] == none || segment_of[argument] == own ? own : several;
      }
    }
    return held;
  }

  Held hold(int id, const Box& box, std::size_t segment, const std::map<int, Held>& held) const {
    const Node& node = graph_[id];
    Held result;
    if (node.kind != Kind::product) {
      in_strips(segments_[segment], box, held, [&](const Block& strip) {
        if (strip.box == box) result.block = strip;
        if (result.block.mid == nullptr && result.block.raw == nullptr) result.block = Block::allocate(box);
        if (strip.box != box) copy(strip, result.block.part(strip.box));
      });
      return result;
    }
    const int last = box.rank - 1;
    std::array factors{box.with(last, {0, 0}), box.with(last - 1, {0, 0})};
    for_each_need(graph_, node, box, [&](std::size_t side, const Box& needed) { factors[side] = needed; });
    result.product = BlockProduct::start(node, factors[0], factors[1], evaluator_.options_.is_rough);
    for (int side = 1; side >= 0 && factors[0].size() > 0; --side) {
      const auto add = [&](const Block& piece) { result.product->add(static_cast<BlockProduct::Side>(side), piece); };
      const Block* const ready = evaluator_.at_hand(node.arguments[side]);
      if (const auto found = evaluator_.weights_.find(node.arguments[side]); found != evaluator_.weights_.end()) {
        add_weights(*result.product, found->second->tile(factors[1][1]), graph_[found->first].arguments[0]);
      } else if (ready != nullptr && !evaluator_.flushes_f16_) {
        add(ready->part(factors[side]));
      } else {
        in_strips(segments_[segment + 1 - side], factors[side], held,
                  [&](const Block& strip) { add(loaded(strip, evaluator_.flushes_f16_)); });
      }
    }
    result.product->multiply(box);
    return result;
  }

  void add_weights(BlockProduct& product, ScaledTile weights, int may_round) const {
    const Node& node = graph_[may_round];
    const std::optional<int> probe = evaluator_.options_.probe;
    if (probe && is_rounded_by(*probe, may_round, node)) weights.narrowed = node.format;
    if (!product.add_weights(std::move(weights), probe ? std::nullopt : std::optional(node.format)))
      throw UnfitForFirstPass();
  }

  Block source(int node, const Box& box, const std::map<int, Held>& held) const {
    const auto found = held.find(node);
    if (found == held.end()) return evaluator_.at_hand(node)->part(box);
    if (!found->second.product) return found->second.block.part(box);
    const Block block = found->second.product->read(box);
    const std::optional<int> probe = evaluator_.options_.probe;
    return probe ? as_probe(*probe, node, graph_[node], block, block) : block;
  }

  void in_strips(const Subgraph& segment, const Box& box, const std::map<int, Held>& held,
                 const std::function<void(const Block&)>& take, const Subgraph::Limits& limits = strip_limits) const {
    for_each_strip(segment, box, held, limits,
                   [&](const Box&, std::vector<Block>& blocks) { take(std::exchange(blocks.back(), {})); });
  }

  // Gives `visit` the blocks by step, of which those of the roots are left.
  void for_each_strip(const Subgraph& segment, const Box& box, const std::map<int, Held>& held,
                      const Subgraph::Limits& limits,
                      const std::function<void(const Box&, std::vector<Block>&)>& visit) const {
    const std::vector<Subgraph::Step>& steps = segment.steps();
    std::vector<Block> blocks(steps.size());
    std::vector<Block> arguments;
    segment.for_each_piece(box, limits, [&](const Box& strip, const Subgraph::Boxes& boxes) {
      for (int i = 0; i < std::ssize(steps); ++i) {
        const Subgraph::Step& step = steps[i];
        if (const std::optional<Box>& own = boxes[i])
          blocks[i] = step.is_source ? source(step.node, *own, held) : compute(step, *own, blocks, arguments);
        for (const int argument : step.arguments) {
          if (steps[argument].last_use == i) blocks[argument] = {};
        }
      }
      visit(strip, blocks);
    });
  }

  Block compute(const Subgraph::Step& step, const Box& box, std::vector<Block>& blocks,
                std::vector<Block>& arguments) const {
    const Node& node = graph_[step.node];
    if (node.kind == Kind::input) return decoded(*graph_.dequantised.at(node.name), box);
    arguments.assign(step.arguments.size(), {});
    for_each_need(graph_, node, box, [&](std::size_t i, const Box& needed) {
      Block& block = blocks[step.arguments[i]];
      const bool loads = block.raw != nullptr && !is_view(node.kind) && !picks_from(node, i);
      if (loads && needed == block.box) block = loaded(block, evaluator_.flushes_f16_);
      arguments[i] = loads ? loaded(block.part(needed), evaluator_.flushes_f16_) : block.part(needed);
    });
    if (is_view(node.kind)) return view(node, graph_[node.arguments[0]].shape, arguments[0], box);
    const Block result = apply(node, arguments, box, evaluator_.options_.arithmetic);
    const std::optional<int> probe = evaluator_.options_.probe;
    return probe ? as_probe(*probe, step.node, node, arguments.empty() ? result : arguments[0], result) : result;
  }

  const Evaluator& evaluator_;
  const Graph& graph_;
  Subgraph all_;
  std::vector<std::size_t> held_steps_;
  std::vector<std::size_t> attention_steps_;
  /// One for each held node, or for a product its right and its left factor, and last the root's.
  std::vector<Subgraph> segments_;
  std::map<int, std::size_t> last_segments_;  ///< That read each held node.
};

Evaluator::Evaluator(Frame& frame, const Graph& graph, const std::vector<Target>& targets, EvaluatorOptions options)
    : graph_(graph),
      options_(options),
      flushes_f16_(frame.uses(step::flush_f16)),
      blocks_(graph.size()),
      needed_(graph.size()),
      targets_(targets) {
  const auto need = [&](int node, const Box& box) {
    needed_[node] = needed_[node] ? bounding(*needed_[node], box) : box;
  };
  for (const auto& [node, box] : targets) need(node, box);
  for (int id = graph.size() - 1; id >= 0; --id) {
    if (const std::optional<Box> box = needed_[id])
      for_each_need(graph, graph[id], *box,
                    [&](std::size_t i, const Box& part) { need(graph[id].arguments[i], part); });
  }
  for (int id = 0; id < graph.size(); ++id) {
    if (needed_[id]) blocks_[id] = stored_view(graph, frame.call(), id);
  }
  if (options.fuses && !options.probe && !flushes_f16_) find_attentions();
  if (options.fuses && !graph.dequantised.empty()) find_quantised_weights();
  // Memory stays within a few times that of the operands.
  room_ = 1 << 21;
  for (const Tensors* group : {&frame.call().capture().inputs, &frame.call().capture().outputs, &graph.constants}) {
    for (const auto& [name, tensor] : *group) room_ += 3 * static_cast<double>(tensor.bytes()) / bytes_per_element;
  }
  for (int id = 0; id < graph.size(); ++id) {
    if (needed_[id] && graph[id].kind == Kind::scatter && !options.probe) store_in_turns_if_long(frame, id);
  }
  for (const Target& target : targets) store_what_is_shared(frame, {target});
  double cost = 0;
  for (const auto& [node, box] : targets)
    cost += stages_.emplace_back(std::make_unique<Stage>(*this, node))->all().cost(box);
  is_brief_ = cost < 1e6;
  if (options.joins_targets && join_targets(cost)) return;
  for (Index i = 0; i < std::ssize(targets); ++i) {
    stages_[i]->all().for_each_piece(targets[i].box, tile_limits(cost),
                                     [&](const Box& tile, const auto&) { tiles_.emplace_back(i, tile); });
  }
}

Evaluator::~Evaluator() = default;

// As codes and their scales do, or the halves of a rotated head.
bool Evaluator::join_targets(double cost_apart) {
  std::set<int> nodes;
  for (const Target& target : targets_) {
    if (target.box.rank == 0 || target.box[0] != targets_[0].box[0] || !nodes.insert(target.node).second) return false;
  }
  if (nodes.size() < 2 || !std::ranges::all_of(stages_, &Stage::holds_nothing)) return false;
  const Subgraph joined(graph_, targets_, attentions_, [&](int node) { return at_hand(node); });
  const Box rows{.rank = 1, .begin = {targets_[0].box.begin[0]}, .count = {targets_[0].box.count[0]}};
  const double cost = joined.cost(rows);
  const Subgraph::Load one_row = joined.load(joined.needs(rows.with(0, {rows.begin[0], 1})));
  if (cost > 0.9 * cost_apart || one_row.footprint > strip_limits.large || tile_limits(cost).starves_threads(one_row))
    return false;
  joined.for_each_piece(rows, tile_limits(cost), [&](const Box& tile, const auto&) { tiles_.emplace_back(0, tile); });
  joined_.emplace(joined);
  return true;
}

// `cost` is that of all the tiles that run side by side. Probes run side by side themselves.
Subgraph::Limits Evaluator::tile_limits(double cost) const {
  return {.small = 1 << 17,
          .large = 1 << 20,
          .growth = 1.03,
          .most_cost = options_.probe ? HUGE_VAL : std::max(std::max(cost, cost_of_turns_) / 48, 4e5)};
}

Subgraph Evaluator::subgraph_of(int root) const {
  return {graph_, root, attentions_, [&](int node) { return at_hand(node); }};
}

void Evaluator::find_attentions() {
  for (int id = 0; id < graph_.size(); ++id) {
    const std::optional<Attention> attention = needed_[id] ? Attention::match(graph_, id) : std::nullopt;
    if (!attention) continue;
    attentions_.emplace(id, *attention);
    for (const int input : attention->inputs()) attention_inputs_[input] = std::make_unique<Stage>(*this, input);
  }
}

// Such a factor counts as at hand, though only its product can read it.
void Evaluator::find_quantised_weights() {
  for (int id = 0; id < graph_.size(); ++id) {
    if (!needed_[id] || graph_[id].kind != Kind::product || graph_[id].shape.size() != 2) continue;
    const int right = graph_[id].arguments[1];
    if (graph_[right].kind != Kind::permute || graph_[right].shape[0] < 64) continue;
    const Node& rounded = graph_[graph_[right].arguments[0]];
    if (rounded.kind != Kind::may_round || rounded.number != 0 || rounded.is_scaled) continue;
    const auto found = graph_.dequantised.find(graph_[rounded.arguments[0]].name);
    if (found == graph_.dequantised.end()) continue;
    weights_[right] = found->second.get();
    blocks_[right] = Block();
  }
}

void Evaluator::store(Frame& frame, const std::vector<Target>& nodes) {
  store_what_is_shared(frame, nodes);
  std::deque<Stage> stages;
  double cost = 0;
  for (const auto& [node, box] : nodes) cost += stages.emplace_back(*this, node).all().cost(box);
  std::vector<std::pair<std::size_t, Box>> tiles;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    stages[i].all().for_each_piece(nodes[i].box, tile_limits(cost),
                                   [&](const Box& tile, const auto&) { tiles.emplace_back(i, tile); });
  }
  std::vector<Block> results(nodes.size());
  std::vector<std::once_flag> is_allocated(nodes.size());
  const auto allocate = [&](std::size_t i) {
    std::call_once(is_allocated[i], [&] { results[i] = Block::allocate(nodes[i].box); });
  };
  // This thread has the blocks of the last turn. Fresh pages take a while, so otherwise that is spread over the cores.
  for (std::size_t i = 0; cost_of_turns_ > 0 && i < nodes.size(); ++i) allocate(i);
  std::vector<std::atomic<bool>> has_radii(nodes.size());
  frame.parallel(std::ssize(tiles), [&](Frame&, Index tile) {
    const std::size_t i = tiles[tile].first;
    allocate(i);
    stages[i].run(tiles[tile].second, [&](const Block& strip) {
      const Block values = loaded(strip, flushes_f16_);
      if (values.radius != nullptr) has_radii[i] = true;
      copy(values, results[i].part(strip.box));
    });
  });
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    if (!has_radii[i]) results[i].radius = results[i].variance = nullptr;
    blocks_[nodes[i].node] = std::move(results[i]);
  }
}

void Evaluator::run_tile(Frame& frame, const Take& take, Index tile) const {
  const auto& [target, box] = tiles_[tile];
  const auto give = [&](Index of, const Block& strip) { take(frame, tile, of, dense(loaded(strip, flushes_f16_))); };
  if (joined_) return stages_[0]->run_joined(*joined_, box, give);
  stages_[target]->run(box, std::bind_front(give, target));
}

void Evaluator::run(Frame& frame, const Take& take) const {
  const Index together = is_brief_ ? std::max<Index>(tiles(), 1) : 1;
  frame.parallel(tiles() / together, [&](Frame& own, Index task) {
    for (Index i = 0; i < together; ++i) run_tile(own, take, task * together + i);
  });
}

void Evaluator::run(Frame& frame, const Take& take, const std::vector<Index>& tiles) const {
  frame.parallel(std::ssize(tiles), [&](Frame& own, Index i) { run_tile(own, take, tiles[i]); });
}

Block Evaluator::whole(Frame& frame) const {
  Block result = Block::allocate(targets_.front().box);
  run(frame, [&](Frame&, Index, Index, const Block& strip) { copy(strip, result.part(strip.box)); });
  return result;
}

}  // namespace radiance
