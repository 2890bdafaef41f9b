// Evaluates nodes of a graph on all cores, in little memory.
//
// A node's box is cut into tiles, one task each. Within a tile, products are made whole, and everything between them in
// strips that fit the cache. What many tiles would repeat is evaluated first, and stored. No cut depends on the number
// of threads.
#pragma once

#include "radiance/reference/frame.hpp"
#include "subgraph.hpp"

namespace radiance {

struct EvaluatorOptions {
  Arithmetic arithmetic;
  bool is_rough = false;  ///< As for BlockProduct.
  /// If set, the values are not balls but those of one imagined right kernel, a probe. Each number gives another.
  std::optional<int> probe;
  bool fuses = false;  ///< Attention, and products with quantised weights. Evaluating may then throw UnfitForFirstPass.
  bool joins_targets = false;  ///< Whether a tile may hold the same rows of every target, if they share work.
};

/// An operand or a constant, or a view of one that moves nothing. Else nothing.
std::optional<Block> stored_view(const Graph& graph, const Call& call, int node);

class Evaluator {
 public:
  /// Stores what the targets' tiles share.
  Evaluator(Frame& frame, const Graph& graph, const std::vector<Target>& targets, EvaluatorOptions options);
  Evaluator(const Evaluator&) = delete;
  Evaluator& operator=(const Evaluator&) = delete;
  ~Evaluator();

  using Take = std::function<void(Frame&, Index tile, Index target, const Block& strip)>;
  Index tiles() const { return std::ssize(tiles_); }
  /// Gives `take` every strip, from any thread. Those of one tile come in order.
  void run(Frame& frame, const Take& take) const;
  void run(Frame& frame, const Take& take, const std::vector<Index>& tiles) const;
  /// Of the first target, and dense.
  Block whole(Frame& frame) const;

 private:
  class Stage;

  const Block* at_hand(int node) const { return blocks_[node] ? &*blocks_[node] : nullptr; }
  Subgraph subgraph_of(int root) const;
  void find_attentions();
  void find_quantised_weights();
  Subgraph::Limits tile_limits(double cost) const;
  void store_what_is_shared(Frame& frame, const std::vector<Target>& roots);
  std::vector<int> worth_storing(int root, Box box, const Subgraph::Limits& limits) const;
  void store(Frame& frame, const std::vector<Target>& nodes);
  void store_in_turns_if_long(Frame& frame, int scatter);
  bool join_targets(double cost_apart);
  void run_tile(Frame& frame, const Take& take, Index tile) const;

  const Graph& graph_;
  EvaluatorOptions options_;
  bool flushes_f16_;
  std::vector<std::optional<Block>> blocks_;  ///< By node: views of operands, and what is stored.
  std::vector<std::optional<Box>> needed_;    ///< By node, for all the targets.
  double room_ = 0;                           ///< How many more elements may be stored.
  double cost_of_turns_ = 0;                  ///< Of all the turns of a scatter, while one is stored.
  bool is_brief_ = false;                     ///< Then starting a thread may take longer than all its tiles.
  Attentions attentions_;
  std::map<int, std::unique_ptr<Stage>> attention_inputs_;
  std::map<int, const Dequantised*> weights_;  ///< By the right factor that they are.
  std::vector<Target> targets_;
  std::vector<std::unique_ptr<Stage>> stages_;  ///< By target.
  std::optional<Subgraph> joined_;
  std::vector<std::pair<Index, Box>> tiles_;  ///< With their targets.
};

}  // namespace radiance
