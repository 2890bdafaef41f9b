#include "memo.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>

namespace radiance {

Memo::Memo(const Frame& frame, const Graph& graph, Arithmetic arithmetic)
    : kept_(frame.variation().memory), digest_(frame.uses(step::flush_f16) ? 1 : 0) {
  const auto add = [&](const auto& numbers) {
    for (const Index number : numbers) digest_ = digest_.fork(number);
  };
  for (int id = 0; kept_ != nullptr && id < graph.size(); ++id) {
    const Node& node = graph[id];
    const Rounding rounding = node.kind == Kind::round ? arithmetic.rounding : Rounding::nearest_even;
    digest_ = digest_.fork(node.name);
    add(std::array{static_cast<Index>(node.kind), static_cast<Index>(node.format), static_cast<Index>(rounding),
                   std::bit_cast<Index>(node.number), static_cast<Index>(node.is_scaled)});
    add(node.shape);
    add(node.arguments);
    add(node.integers);
  }
}

std::string Memo::key(std::string_view what, const Output& output, const Box& box) const {
  return fmt::format("{} {} {} {} {}", what, Random(digest_).bits(), output.node(), box.begin, box.count);
}

}  // namespace radiance
