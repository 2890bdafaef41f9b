#include "unseen.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "digest.hpp"
#include "radiance/check/call_order.hpp"
#include "radiance/core/cut.hpp"

namespace radiance {
namespace {

std::string with_commas(Index count) {
  std::string text = std::to_string(count);
  for (Index place = std::ssize(text) - 3; place > 0; place -= 3) text.insert(place, 1, ',');
  return text;
}

std::string first_of(std::vector<std::string> items, std::size_t most) {
  if (items.size() > most + 1) {
    items[most] = fmt::format("and {} more", items.size() - most);
    items.resize(most + 1);
  }
  return join(items, ", ");
}

std::string layers_without_captures(const Report& report, std::size_t most) {
  std::set<Index> layers = report.layers;
  for (const Result& result : report.results) layers.erase(CallOrder(result.meta).layer);
  for (const auto& [op, passes] : report.unlisted) {
    for (const Index layer : passes.layers) layers.erase(layer);
  }
  std::vector<std::string> runs;
  for (const Span run : runs_of({layers.begin(), layers.end()}))
    runs.push_back(run.count == 1 ? std::to_string(run.begin) : fmt::format("{}-{}", run.begin, run.end() - 1));
  return runs.empty() ? ""
                      : fmt::format("; no captures of layer{} {}", layers.size() == 1 ? "" : "s", first_of(runs, most));
}

}  // namespace

std::string describe_unseen(const Report& report, std::size_t most) {
  if (!report.not_seen) return "";
  std::vector<std::pair<std::string, Index>> counts(report.not_seen->begin(), report.not_seen->end());
  std::ranges::stable_sort(counts, std::greater(), &std::pair<std::string, Index>::second);
  std::vector<std::string> names;
  names.reserve(counts.size());
  for (const auto& [name, count] : counts) names.push_back(fmt::format("{} ({})", name, with_commas(count)));
  const Counts verdicts = counts_of(report);
  const Index judged = verdicts[Status::pass] + verdicts[Status::coarse] + verdicts.wrong();
  return fmt::format("{} {} call{}; not seen: {}{}", is_comparison(report) ? "compared" : "judged", with_commas(judged),
                     judged == 1 ? "" : "s", names.empty() ? "nothing" : first_of(names, most),
                     layers_without_captures(report, most));
}

}  // namespace radiance
