// The last nodes of a graph, which each have a value for every output, and the leaves that they start from.
#pragma once

#include "evaluator.hpp"
#include "radiance/reference/enclosures.hpp"

namespace radiance {

class Ending {
 public:
  /// A node whose column `first + i * step` goes with column i of the output, unless it has only one.
  struct Term {
    int node;
    Index first = 0;
    Index step = 1;

    bool operator==(const Term&) const = default;
  };

  /// Nothing if some step has no rule on Enclosures.
  static std::optional<Ending> match(const Call& call, const Graph& graph, int root, Arithmetic arithmetic);

  const std::vector<Term>& leaves() const { return leaves_; }
  bool is_copy() const { return steps_.size() == 1; }

  Enclosures operator()(std::vector<Enclosures> leaves) const;
  /// The radii are the evaluator's, since these rules need no variance. All leaves have the same box.
  Block operator()(const std::vector<Block>& leaves) const;

 private:
  struct Step {
    Term term;
    std::vector<int> arguments;  ///< Earlier steps. A leaf has none.
  };

  Ending(const Graph& graph, Arithmetic arithmetic) : graph_(graph), arithmetic_(arithmetic) {}

  std::optional<int> step_of(const Call& call, const Shape& output, Term term, int depth);
  bool has(Kind kind) const;
  template <class Values, class Rule>
  Values evaluate(const std::vector<Values>& leaves, Rule rule) const;

  const Graph& graph_;
  Arithmetic arithmetic_;
  std::vector<Term> leaves_;
  std::vector<Step> steps_;
};

}  // namespace radiance
