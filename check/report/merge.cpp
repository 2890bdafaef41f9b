#include "radiance/check/merge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "radiance/core/error.hpp"
#include "radiance/fixtures/coverage.hpp"

namespace radiance {
namespace {

// "2, 5 to 9". The shards are sorted and distinct.
std::string missing_from(const std::vector<ShardReport>& shards) {
  std::vector<std::string> gaps;
  const auto add_gap = [&](Index first, Index last) {
    if (first <= last) gaps.push_back(first == last ? std::to_string(first) : fmt::format("{} to {}", first, last));
  };
  Index previous = 0;
  for (const ShardReport& shard : shards)
    add_gap(std::exchange(previous, shard.report.shard.index) + 1, shard.report.shard.index - 1);
  if (previous < shards.front().report.shard.count) add_gap(previous + 1, shards.front().report.shard.count);
  return join(gaps, ", ");
}

void check_one_whole_run(const std::vector<ShardReport>& shards) {
  const Shard& first = shards.front().report.shard;
  for (const auto& [path, report] : shards) {
    if (report.shard.run.empty())
      throw InputError(fmt::format("{} is not the report of a finished run or shard", path));
    if (report.shard.run != first.run || report.shard.count != first.count) {
      throw InputError(fmt::format("{} is of another run ({}, in {} shards) than {} ({}, in {} shards)", path,
                                   report.shard.run, report.shard.count, shards.front().path, first.run, first.count));
    }
  }
  const auto repeated =
      std::ranges::adjacent_find(shards, {}, [](const ShardReport& s) { return s.report.shard.index; });
  if (repeated != shards.end()) {
    throw InputError(fmt::format("{} and {} are both shard {}/{}", repeated[0].path, repeated[1].path,
                                 repeated->report.shard.index, first.count));
  }
  if (std::ssize(shards) < first.count)
    throw InputError(fmt::format("of {} shards, these are missing: {}", first.count, missing_from(shards)));
}

// A shard takes every count-th case of each kernel, so the shards take turns.
std::vector<Result> interleaved(std::vector<ShardReport>& shards) {
  std::map<std::string, std::size_t> ranks;
  std::multimap<std::pair<std::size_t, Index>, Result*> ordered;
  for (ShardReport& shard : shards) {
    std::map<std::string, Index> turns;
    for (Result& result : shard.report.results)
      ordered.insert({{ranks.emplace(result.kernel, ranks.size()).first->second, turns[result.kernel]++}, &result});
  }
  std::vector<Result> results;
  results.reserve(ordered.size());
  for (const auto& [place, result] : ordered) results.push_back(std::move(*result));
  return results;
}

}  // namespace

Report merge(std::vector<ShardReport> shards) {
  if (shards.empty()) throw InputError("there are no reports to merge");
  std::ranges::stable_sort(shards, {}, [](const ShardReport& shard) { return shard.report.shard.index; });
  check_one_whole_run(shards);
  Report whole{.results = interleaved(shards), .shard = {.run = shards.front().report.shard.run}};
  std::vector<std::string> devices;
  for (const auto& [path, report] : shards) {
    if (!contains(devices, report.device)) devices.push_back(report.device);
    whole.is_cut_short = whole.is_cut_short || report.is_cut_short;
    for (const std::string& note : report.notes) {
      if (!contains(whole.notes, note)) whole.notes.push_back(note);
    }
    for (const auto& [kernel, features] : report.coverage) {
      for (const auto& [feature, count] : features) whole.coverage[kernel][feature] += count;
    }
  }
  for (auto& [kernel, counts] : whole.coverage) {
    // A pair is missing only if every shard that ran the kernel lists it.
    std::erase_if(counts, [&, &name = kernel](const auto& count) {
      return count.first.starts_with(pair_prefix) && std::ranges::any_of(shards, [&](const ShardReport& shard) {
               return shard.report.coverage.contains(name) && !shard.report.coverage.at(name).contains(count.first);
             });
    });
    if (shards.size() > 1) abridge_missing_pairs(counts);
  }
  whole.device = join(devices, " and ");
  return whole;
}

}  // namespace radiance
