// Finds attention in a graph, so that a first pass can take its two products and the softmax between them at once.
#pragma once

#include <map>

#include "radiance/reference/rough_attention.hpp"

namespace radiance {

/// A first pass met values that it has no rule for. The nodes must be evaluated one by one.
struct UnfitForFirstPass {};

class Attention {
 public:
  /// `root` is the second product.
  static std::optional<Attention> match(const Graph& graph, int root);

  /// The nodes that it reads.
  std::vector<int> inputs() const;
  /// The terms of both products for a box of the root, and the keys' and values' elements that it loads.
  std::pair<double, double> work(const Box& box) const;

  using Fetch = std::function<void(int node, const Box&, const std::function<void(const Block&)>&)>;
  /// Throws UnfitForFirstPass.
  Block evaluate(const Box& box, const Fetch& fetch) const;

 private:
  struct Mask {
    RoughAttention::Use use;
    int node;
    int masked;  ///< The node that applies it.
  };

  Attention(const Graph& graph, int root) : graph_(&graph), root_(root) {}
  const Node& node(int id) const { return (*graph_)[id]; }
  std::optional<double> constant_of(int id) const;
  std::optional<int> past_tanh(int id) const;
  std::optional<int> past_weights(int id);
  std::optional<int> past_scores(int id);
  RoughAttention::Mask load(const Mask& mask, const Box& scores, const Fetch& fetch) const;

  const Graph* graph_;
  int root_;
  int scores_ = -1;  ///< The first product.
  std::vector<Mask> masks_;
  RoughAttention pass_;
};

using Attentions = std::map<int, Attention>;

}  // namespace radiance
