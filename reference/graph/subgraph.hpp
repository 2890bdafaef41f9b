// The nodes that one node needs, what a box of it needs of each, and how to cut that box into pieces that fit a cache.
#pragma once

#include <functional>

#include "attention.hpp"

namespace radiance {

/// Gives `visit` each argument's number and what `box` of the node needs of it. An empty box is not visited.
void for_each_need(const Graph& graph, const Node& node, const Box& box,
                   const std::function<void(std::size_t, const Box&)>& visit);
/// Whether the node picks single elements of that argument, so that it need not be loaded first.
inline bool picks_from(const Node& node, std::size_t argument) {
  return (node.kind == Kind::gather && argument == 0) || (node.kind == Kind::scatter && argument == 2);
}
Box bounding(const Box& left, const Box& right);

struct Target {
  int node;
  Box box;
};

class Subgraph {
 public:
  struct Step {
    int node;
    std::vector<int> arguments;  ///< Steps. A source has none.
    bool is_source = false;
    int contiguous_axis = -1;  ///< Of a source that lies in an operand.
    int last_use = -1;
    const Attention* attention = nullptr;  ///< Of a source that is computed on demand.
  };
  using Sources = std::function<const Block*(int)>;
  /// By step, where it is needed.
  using Boxes = std::vector<std::optional<Box>>;

  /// The work, in additions of two balls, and the most elements that one node holds.
  struct Load {
    double cost = 0;
    double footprint = 0;
  };
  struct Limits {
    double small;      ///< A piece with a larger footprint is cut, if that repeats little work.
    double large;      ///< And one past this is cut whatever that repeats.
    double growth;     ///< What counts as little.
    double most_cost;  ///< A piece that costs more is cut as a small one is, to keep the threads in step.

    /// Such a piece is cut more readily, since some threads would get none.
    bool starves_threads(Load load) const { return load.cost > 6.5 * most_cost; }
  };
  /// The pieces that a box would be cut into, or none.
  struct Cut {
    int axis = -1;
    Index pieces = 0;
  };

  /// It ends at the nodes for which `source` gives a block, which may be an empty one, and at `attentions`.
  Subgraph(const Graph& graph, int root, const Attentions& attentions, const Sources& source)
      : Subgraph(graph, std::vector<Target>{{root}}, attentions, source) {}
  /// Of several roots, a box has one axis. It stands for those rows of each, along its first axis.
  Subgraph(const Graph& graph, std::vector<Target> roots, const Attentions& attentions, const Sources& source);

  const std::vector<Step>& steps() const { return steps_; }
  /// The step of a root, and what `box` means for it.
  std::pair<int, Box> part_of_root(std::size_t root, const Box& box) const;
  Boxes needs(const Box& box) const;
  Load load(const Boxes& boxes) const;
  double cost(const Box& box) const { return load(needs(box)).cost; }
  Cut cut_of(const Box& box, Load load, const Limits& limits) const;
  void for_each_piece(const Box& box, const Limits& limits,
                      const std::function<void(const Box&, const Boxes&)>& visit) const;

 private:
  const Graph& graph_;
  std::vector<Target> roots_;  ///< With steps in place of nodes.
  std::vector<Step> steps_;    ///< In the graph's order, so a root is last.
};

}  // namespace radiance
