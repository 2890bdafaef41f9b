#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "radiance/core/region.hpp"

namespace radiance {

/// Mapping memory costs more than a small case does, so plain mappings are kept and handed out again.
class Mappings {
 public:
  template <class Make>
  std::shared_ptr<std::byte> get(Index bytes, const std::vector<Span>& backed, Make make) {
    if (backed.size() != 1) return make(bytes, backed);
    for (const Kept& kept : kept_) {
      if (is_idle(kept) && kept.bytes == bytes && kept.range.begin == backed[0].begin &&
          kept.range.count == backed[0].count)
        return kept.memory;
    }
    Index total = backed[0].count;
    for (const Kept& kept : kept_) total += kept.range.count;
    if (total > most_kept_bytes) std::erase_if(kept_, is_idle);
    return kept_.emplace_back(Kept{bytes, backed[0], make(bytes, backed)}).memory;
  }

 private:
  struct Kept {
    Index bytes;
    Span range;
    std::shared_ptr<std::byte> memory;
  };

  static constexpr Index most_kept_bytes = Index{256} << 20;
  static bool is_idle(const Kept& kept) { return kept.memory.use_count() == 1; }

  std::vector<Kept> kept_;
};

}  // namespace radiance
