#include "radiance/core/drawing.hpp"

#include <algorithm>
#include <bit>

namespace radiance {
namespace {

// Each power of two up to `most` is about as likely as any other.
Index log_uniform(Random& random, Index most) {
  const Index top = Index{2} << random.between(0, static_cast<Index>(std::bit_width<std::uint64_t>(most)) - 1);
  return random.between(top / 2, std::min(top - 1, most));
}

}  // namespace

Index draw_size(Random& random, const AxisSpec& axis, Index most) {
  std::vector<Index> edges = axis.edges;
  std::erase_if(edges, [&](Index edge) { return edge > most; });
  Index size = most < 16 ? random.between(axis.min, std::max(axis.min, most)) : log_uniform(random, most);
  if (!edges.empty() && random.chance(axis.on_edge)) {
    size = random.pick(edges);
  } else if (!edges.empty() && most >= 16 && random.chance(0.6)) {
    size = random.pick(edges) + axis.multiple * random.pick<Index>({-8, -1, -1, 1, 1, 2, 3, 8, 16});
  } else if (size > 16 && random.chance(0.5)) {
    size -= size % 8;
  }
  return std::clamp(size - size % axis.multiple, axis.min, std::max(axis.min, most - most % axis.multiple));
}

std::vector<Index> smaller_numbers(Index value, Index least, Index multiple) {
  std::vector<Index> numbers;
  for (Index gap = (value - least) / multiple; gap > 0; gap /= 2) numbers.push_back(value - gap * multiple);
  return numbers;
}

void add_size_features(const std::string& name, const std::vector<Index>& edges, const std::vector<Index>& sizes,
                       Features& features) {
  if (edges.empty()) return;
  const auto is_edge = [&](Index size) { return std::ranges::count(edges, size) > 0; };
  features[name + " at a tile edge"] = std::ranges::any_of(sizes, is_edge);
  features[name + " off the tile edges"] = !std::ranges::all_of(sizes, is_edge);
}

}  // namespace radiance
