// Chooses the nodes that are evaluated once and stored, since tiles would otherwise repeat them.
#include <algorithm>
#include <cmath>
#include <set>

#include "evaluator.hpp"

namespace radiance {
namespace {

// A stored element goes to fresh pages and comes back from memory.
constexpr double cost_per_stored = 16;

}  // namespace

void Evaluator::store_what_is_shared(Frame& frame, const std::vector<Target>& roots) {
  for (;;) {
    std::set<int> nodes;
    double cost = 0;
    for (const auto& [root, box] : roots) cost += subgraph_of(root).cost(box);
    for (const auto& [root, box] : roots) {
      for (const int node : worth_storing(root, box, tile_limits(cost))) {
        if (nodes.insert(node).second) room_ -= static_cast<double>(needed_[node].value().size());
      }
    }
    if (nodes.empty()) return;
    // Those that need none of the others are stored side by side, as one is too little for all cores.
    while (std::erase_if(nodes, [&](int node) { return blocks_[node].has_value(); }), !nodes.empty()) {
      std::vector<Target> ready;
      for (const int node : nodes) {
        const auto is_awaited = [&](const Subgraph::Step& step) {
          return step.node != node && nodes.contains(step.node);
        };
        if (std::ranges::none_of(subgraph_of(node).steps(), is_awaited)) ready.push_back({node, needed_[node].value()});
      }
      store(frame, ready);
    }
  }
}

// All experts' rows together are many times as large as their sum. So a few parts are stored and added, and then make
// room for the next. How many depends on the threads, but the tiles and the order of the additions do not.
void Evaluator::store_in_turns_if_long(Frame& frame, int scatter) {
  const Node& node = graph_[scatter];
  const Node& values = graph_[node.arguments[2]];
  const Box box = needed_[scatter].value();
  const std::optional<Box> all = needed_[node.arguments[2]];
  const bool has_form = node.integers[0] == 0 && values.kind == Kind::concatenate && values.integers[0] == 0 &&
                        graph_[node.arguments[0]].kind == Kind::expand && needed_[node.arguments[0]] == box &&
                        graph_[node.arguments[1]].shape[0] == values.shape[0];
  if (!has_form || !all || all->size() < std::max<Index>(2 * box.size(), 1 << 21)) return;
  const auto whole_of = [&](int id) {
    return Evaluator(frame, graph_, {{id, needed_[id].value()}}, options_).whole(frame);
  };
  const Block result = whole_of(node.arguments[0]);
  const Block indices = whole_of(node.arguments[1]);
  const Index height = ceil_div(box.count[0], 32);
  std::vector<std::unique_ptr<BlockScatter>> bands(ceil_div(box.count[0], height));
  frame.parallel(std::ssize(bands), [&](Frame&, Index i) {
    bands[i] = BlockScatter::start(node, result.part(box.with(0, piece_of(box[0], i, height))));
  });
  const std::vector<std::optional<Block>> kept = blocks_;
  const double room = std::exchange(room_, HUGE_VAL);
  cost_of_turns_ = subgraph_of(node.arguments[2]).cost(*all);
  const Index parts_of_turn = Frame::threads() * ceil_div(std::ssize(values.arguments), 16);
  Index done = 0;
  for (auto next = values.arguments.begin(); next != values.arguments.end(); blocks_ = kept) {
    std::vector<Target> parts;
    const Index first = done;
    for (; next != values.arguments.end() && std::ssize(parts) < parts_of_turn; done += graph_[*next++].shape[0]) {
      if (graph_[*next].shape[0] > 0) parts.push_back({*next, all->with(0, {0, graph_[*next].shape[0]})});
    }
    store(frame, parts);
    frame.parallel(std::ssize(bands), [&](Frame&, Index i) {
      for (Index row = first; const auto& [part, own] : parts) {
        const Block places = indices.part(indices.box.with(0, {std::exchange(row, row + own.count[0]), own.count[0]}));
        bands[i]->write(places, at_hand(part)->part(own), options_.arithmetic.deviations);
      }
    });
  }
  frame.parallel(std::ssize(bands), [&](Frame&, Index i) { bands[i]->finish(); });
  blocks_[scatter] = result;
  room_ = room;
  cost_of_turns_ = 0;
}

// It follows the cuts down to a tile. Where one would repeat much, the nodes that both halves need whole are worth
// storing. Where none makes a long reduction fit, the reduction before it is.
std::vector<int> Evaluator::worth_storing(int root, Box box, const Subgraph::Limits& limits) const {
  const Subgraph all = subgraph_of(root);
  const std::vector<Subgraph::Step>& steps = all.steps();
  const auto size_of = [&](int step) { return static_cast<double>(needed_[steps[step].node].value().size()); };
  const auto half_of = [&](int axis) { return box.with(axis, {box.begin[axis], box.count[axis] / 2}); };
  const double whole_cost = all.cost(box);
  for (;;) {
    const Subgraph::Boxes boxes = all.needs(box);
    const Subgraph::Load load = all.load(boxes);
    if (load.footprint <= limits.large && !limits.starves_threads(load)) return {};
    if (const int axis = all.cut_of(box, load, {0, HUGE_VAL, limits.growth, HUGE_VAL}).axis; axis >= 0) {
      box = half_of(axis);
      continue;
    }
    std::vector<int> best;
    double least = room_;
    double least_growth = HUGE_VAL;
    for (int axis = 0; axis < box.rank; ++axis) {
      if (box.count[axis] < 2) continue;
      const Subgraph::Boxes half = all.needs(half_of(axis));
      least_growth = std::min(least_growth, 2 * all.load(half).cost / load.cost);
      std::set<int> shared;
      for (std::size_t i = 0; i < steps.size(); ++i) {
        for (int argument : half[i] && half[i] != boxes[i] ? steps[i].arguments : std::vector<int>()) {
          while (!steps[argument].is_source && is_view(graph_[steps[argument].node].kind))
            argument = steps[argument].arguments[0];
          const bool is_computed = !steps[argument].arguments.empty() || steps[argument].attention != nullptr;
          if (!is_computed || !half[argument] || half[argument] != boxes[argument]) continue;
          // A few rows times a decoded weight are far less to keep than that weight.
          const Node& user = graph_[steps[i].node];
          const bool keeps_product = user.kind == Kind::product && user.shape.size() == 2 && i + 1 < steps.size() &&
                                     16 * size_of(static_cast<int>(i)) < size_of(argument);
          shared.insert(keeps_product ? static_cast<int>(i) : argument);
        }
      }
      std::erase_if(shared, [&](int step) { return size_of(step) > room_; });
      std::vector<int> nodes;
      double size = 0;
      for (const int step : shared) {
        nodes.push_back(steps[step].node);
        size += size_of(step);
      }
      if (!nodes.empty() && size < least) std::tie(best, least) = std::pair(nodes, size);
    }
    const double repeats = (least_growth - 1) * whole_cost;
    if (!best.empty() && (load.footprint > limits.large || repeats > least * cost_per_stored)) return best;
    if (const int axis = all.cut_of(box, load, limits).axis; axis >= 0) {
      box = half_of(axis);
      continue;
    }
    for (int i = static_cast<int>(steps.size()) - 2; i >= 0; --i) {
      const bool reduces = !steps[i].is_source && graph_[steps[i].node].kind >= Kind::sum;
      if (reduces && boxes[i] && boxes[i]->size() > box.size() && size_of(i) <= room_) return {steps[i].node};
    }
    return {};
  }
}

}  // namespace radiance
