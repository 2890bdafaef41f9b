#include "gated_rows.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ranges>
#include <set>

#include "ending.hpp"
#include "radiance/reference/elementwise.hpp"

namespace radiance {
namespace {

// Values that go with a box of an output, seen as [tokens, heads, columns]. Along an axis of one they repeat.
class Rows {
 public:
  explicit Rows(const Block& block) : block_(block) {
    const int last = block.box.rank - 1;
    counts_ = {block.box.count[0], last == 2 ? block.box.count[1] : 1, block.box.count[last]};
    strides_ = {block.strides[0], block.strides[1], block.strides[last]};
    for (int axis = 0; axis < 3; ++axis) strides_[axis] *= counts_[axis] > 1 ? 1 : 0;
  }

  bool is_shared() const { return counts_[0] * counts_[1] == 1; }

  /// A row for each head of these tokens, which count from the first of the box.
  Enclosures enclosed(Span tokens, Index heads, bool flushes_f16) const {
    const Index own = counts_[0] > 1 ? tokens.count : 1;
    Block part = block_.advanced(tokens.begin * strides_[0]);
    part.box = {.rank = 3, .count = {own, counts_[1], counts_[2]}};
    part.strides = {strides_[0], strides_[1], strides_[2]};
    const Enclosures rows = enclose(part, flushes_f16);
    const bool fits = rows.rows == 1 || rows.rows == tokens.count * heads;
    return fits ? rows : repeated(rows, tokens.count * heads, own > 1 ? heads : 1);
  }

  /// As a block of one axis.
  Block picked(const std::vector<Doubts::Place>& places, Index heads, bool flushes_f16) const {
    const Box box = Box::whole({std::ssize(places)});
    Block result = Block::allocate(box, block_.radius == nullptr);
    const Index bytes = info(block_.format).bytes;
    auto* const bits = reinterpret_cast<std::byte*>(result.mid);
    for (Index i = 0; const auto [row, column] : places) {
      const Index at = row / heads * strides_[0] + row % heads * strides_[1] + column * strides_[2];
      if (block_.raw == nullptr) result.mid[i] = block_.mid[at];
      if (block_.radius != nullptr) result.variance[i] = result.radius[i] = block_.radius[at];
      if (block_.raw != nullptr && bytes == 2) std::memcpy(bits + 2 * i, block_.raw + 2 * at, 2);
      if (block_.raw != nullptr && bytes != 2) std::memcpy(bits + bytes * i, block_.raw + bytes * at, bytes);
      ++i;
    }
    if (block_.raw == nullptr) return result;
    return loaded({.box = box, .strides = {1}, .raw = bits, .format = block_.format}, flushes_f16);
  }

 private:
  Block block_;
  std::array<Index, 3> counts_{};
  std::array<Index, 3> strides_{};
};

// Some tokens of all outputs, which share their leaves.
class Band {
 public:
  Band(Frame& frame, const Graph& graph, Span tokens, Arithmetic arithmetic)
      : frame_(frame), graph_(graph), tokens_(tokens), arithmetic_(arithmetic) {}

  /// False, having reported nothing, unless the first pass accepts the whole box.
  bool settle(const Output& output, const Ending& ending, const Box& box) {
    const Index heads = box.rank == 3 ? box.count[1] : 1;
    const Index columns = box.count[box.rank - 1];
    const Index height = std::max<Index>(elements_at_once / (heads * columns), 1);
    std::vector<Rows> leaves;
    for (const Ending::Term& term : ending.leaves()) leaves.emplace_back(leaf(term, box));
    const auto balls_at = [&](const std::vector<Doubts::Place>& places) {
      std::vector<Block> picks;
      picks.reserve(leaves.size());
      for (const Rows& rows : leaves) picks.push_back(rows.picked(places, heads, flushes_f16_));
      return ending(picks);
    };
    const Rows observed(output.stored(box));
    std::vector<Enclosures> tiles(leaves.size());
    Doubts doubts;
    for (Index i = 0; i * height < box.count[0]; ++i) {
      const Span tokens = piece(i, height, box.count[0]);
      for (std::size_t k = 0; k < leaves.size(); ++k) {
        if (i == 0 || !leaves[k].is_shared()) tiles[k] = leaves[k].enclosed(tokens, heads, flushes_f16_);
      }
      doubts.add(observed.enclosed(tokens, heads, false), output.rounding().format, ending(tiles),
                 tokens.begin * heads);
      if (doubts.are_too_many()) return false;
    }
    const auto balls = [](const Block& block) {
      return Balls{.rows = 1, .columns = block.box.size(), .mid = block.mid, .radius = block.radius};
    };
    const std::optional<Screen> found = doubts.places.empty()
                                            ? doubts.settled()
                                            : doubts.resolved(balls(observed.picked(doubts.places, heads, false)),
                                                              balls(balls_at(doubts.places)), output.rounding());
    if (!found) return false;
    // What is settled counts as inexact, so some of the operand must be. Those in doubt may all be exact ties.
    if (found->inexact == 0 && !inexact_.contains(output.operand().id)) {
      std::vector<Doubts::Place> first(std::min<Index>(box.size(), 256));
      for (Index i = 0; i < std::ssize(first); ++i) first[i] = {i / columns, i % columns};
      const Block sample = balls_at(first);
      const auto is_inexact = [](double radius) { return radius > 0 && radius < HUGE_VAL; };
      if (sample.radius == nullptr || std::none_of(sample.radius, sample.radius + first.size(), is_inexact))
        return false;
    }
    inexact_.insert(output.operand().id);
    output.settle(frame_, box, *found);
    return true;
  }

 private:
  Block leaf(const Ending::Term& term, const Box& box) {
    auto [known, is_new] = leaves_.try_emplace(term.node);
    if (is_new) known->second = values_of(term.node);
    const Block& all = known->second;
    Block part = all.box.count[0] > 1 ? all.part(all.box.with(0, box[0])) : all;
    if (const int last = box.rank - 1; all.box.count[last] > 1) {
      part = part.part(part.box.with(last, {term.first, box.count[last]}));
      part.strides[last] *= term.step;
    }
    return part;
  }

  Block values_of(int node) const {
    if (const std::optional<Block> stored = stored_view(graph_, frame_.call(), node)) return *stored;
    const Box whole = Box::whole(graph_[node].shape);
    const Box box = whole.count[0] == 1 ? whole : whole.with(0, tokens_);
    Block block = Evaluator(frame_, graph_, {{node, box}}, {arithmetic_}).whole(frame_);
    bool is_f32 = true;
    for (Index i = 0; is_f32 && i < box.size(); ++i)
      is_f32 = block.radius[i] == 0 && block.mid[i] == static_cast<float>(block.mid[i]);
    if (is_f32) block.radius = block.variance = nullptr;
    return block;
  }

  Frame& frame_;
  const Graph& graph_;
  Span tokens_;
  Arithmetic arithmetic_;
  bool flushes_f16_ = frame_.uses(step::flush_f16);
  std::map<int, Block> leaves_;
  std::set<int> inexact_;  ///< Operands.
};

bool may_gain(const Frame& frame, const Output& output) {
  const Box& box = output.box();
  return frame.effort() == Effort::screen && (box.rank == 2 || box.rank == 3) && box.count[box.rank - 1] >= 16 &&
         box.size() >= 1 << 12 && info(output.rounding().format).bytes == 2 &&
         output.rounding().rounding != Rounding::toward_zero;
}

bool rounds(const Graph& graph) {
  return std::ranges::any_of(std::views::iota(0, graph.size()), [&](int id) { return graph[id].kind == Kind::round; });
}

}  // namespace

std::vector<Output> expect_gated_rows(Frame& frame, const Graph& graph, std::vector<Output> outputs,
                                      Arithmetic arithmetic) {
  std::vector<std::pair<Output, Ending>> gated;
  std::vector<Output> rest;
  Index widest = 0;
  for (const Output& output : outputs) {
    const bool fits = may_gain(frame, output) && (gated.empty() || output.box()[0] == gated[0].first.box()[0]);
    const auto ending = fits ? Ending::match(frame.call(), graph, output.node(), arithmetic) : std::nullopt;
    // What is only copied goes along with the rest of its operand, as the channels that do not turn.
    if (ending && (!ending->is_copy() || (!gated.empty() && gated.back().first.operand().id == output.operand().id))) {
      gated.emplace_back(output, *ending);
      widest = std::max(widest, output.box().with(0, {0, 1}).size());
      continue;
    }
    // After a rounding a first pass often gives up, and outputs that it has parted no longer share their work.
    if (!stored_view(graph, frame.call(), output.node()) && rounds(graph)) return outputs;
    rest.push_back(output);
  }
  if (gated.empty()) return outputs;
  const Index tokens = gated[0].first.box().count[0];
  const Index height = 8 * ceil_div(elementwise_region, widest);
  frame.parallel(ceil_div(tokens, height), [&](Frame& own, Index task) {
    const Span span = piece(task, height, tokens);
    Band band(own, graph, span, arithmetic);
    for (const auto& [output, ending] : gated) {
      const Index step = ceil_div(2 * elementwise_region, output.box().with(0, {0, 1}).size());
      std::vector<Target> unsettled;
      for (Index i = 0; i * step < span.count; ++i) {
        const Box box = output.box().with(0, piece_of(span, i, step));
        if (!band.settle(output, ending, box)) unsettled.push_back({output.node(), box});
      }
      if (unsettled.empty()) continue;
      Evaluator(own, graph, unsettled, {arithmetic})
          .run(own, [&, &whose = output](Frame& inner, Index, Index, const Block& strip) {
            whose.expect(inner, strip, nullptr);
          });
    }
  });
  return rest;
}

}  // namespace radiance
