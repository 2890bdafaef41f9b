#include "radiance/device/pages.hpp"

#include <algorithm>

namespace radiance {
namespace {

Index backed_bytes(const std::vector<Span>& backed) {
  Index bytes = 0;
  for (const Span span : backed) bytes += span.count;
  return bytes;
}

}  // namespace

std::shared_ptr<std::byte> Pages::map(Index bytes, const std::vector<Span>& backed) {
  constexpr Index most_kept_bytes = Index{512} << 20;
  constexpr std::size_t most_kept = 256;
  const auto is_idle = [](const Kept& kept) { return kept.memory.use_count() == 1; };
  const auto found = std::ranges::find_if(
      kept_, [&](const Kept& kept) { return is_idle(kept) && kept.bytes == bytes && kept.backed == backed; });
  if (found != kept_.end()) {
    kept_.splice(kept_.begin(), kept_, found);
    return found->memory;
  }
  Index total = backed_bytes(backed);
  std::size_t count = 0;
  kept_.remove_if([&](const Kept& kept) {
    total += backed_bytes(kept.backed);
    return (++count > most_kept || total > most_kept_bytes) && is_idle(kept);
  });
  return kept_.emplace_front(Kept{bytes, backed, map_anew(bytes, backed)}).memory;
}

}  // namespace radiance
