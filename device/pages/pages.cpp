#include "radiance/device/pages.hpp"

namespace radiance {

std::shared_ptr<std::byte> Pages::map(Index bytes, const std::vector<Span>& backed) {
  constexpr Index most_kept_bytes = Index{256} << 20;
  const auto is_idle = [](const Kept& kept) { return kept.memory.use_count() == 1; };
  if (backed.size() != 1) return map_anew(bytes, backed);
  for (const Kept& kept : kept_) {
    if (is_idle(kept) && kept.bytes == bytes && kept.range.begin == backed[0].begin &&
        kept.range.count == backed[0].count)
      return kept.memory;
  }
  Index total = backed[0].count;
  for (const Kept& kept : kept_) total += kept.range.count;
  if (total > most_kept_bytes) std::erase_if(kept_, is_idle);
  return kept_.emplace_back(Kept{bytes, backed[0], map_anew(bytes, backed)}).memory;
}

}  // namespace radiance
