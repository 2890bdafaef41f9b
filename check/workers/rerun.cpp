#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "radiance/check/workers.hpp"

namespace radiance {

std::optional<Rerun> find_rerun(Workers& workers, const std::string& request, std::vector<std::string> earlier,
                                const std::function<bool(const Verdict&)>& fails) {
  const std::optional<Verdict> alone = workers.run_afresh({request});
  if (!alone) return std::nullopt;
  if (fails(*alone)) return Rerun{{request}, true};
  const auto fails_after = [&](std::vector<std::string> requests) {
    requests.push_back(request);
    return fails(workers.run_afresh(requests).value_or(Verdict()));
  };
  Rerun intermittent{{request},
                     false,
                     "it does not fail in every fresh process, even after the same calls, so the rerun may pass. "
                     "That points to a race"};
  if (earlier.empty() || !fails_after(earlier)) return intermittent;
  // Drops ever smaller runs of the earlier requests, for as long as the failure stays.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  const auto has_time = [&] { return std::chrono::steady_clock::now() < deadline; };
  for (Index run = std::ssize(earlier); run > 1 && has_time();) {
    run = (run + 1) / 2;
    for (Index first = 0; first < std::ssize(earlier) && has_time();) {
      std::vector<std::string> fewer = earlier;
      fewer.erase(fewer.begin() + first, fewer.begin() + std::min(first + run, std::ssize(fewer)));
      if (!fewer.empty() && fails_after(fewer)) {
        earlier = std::move(fewer);
      } else {
        first += run;
      }
    }
  }
  // A race can look like this by chance, but hardly twice.
  if (fails_after({}) || !fails_after(earlier)) return intermittent;
  const std::string note = fmt::format(
      "it passes alone in a fresh process, and fails after {} earlier call{}, so the kernel keeps something "
      "from one call to the next",
      earlier.size(), earlier.size() == 1 ? "" : "s");
  earlier.push_back(request);
  return Rerun{std::move(earlier), true, note};
}

}  // namespace radiance
