#include "file_batch.hpp"

#include <omp.h>

#include <algorithm>
#include <numeric>

namespace radiance {
namespace {

// A call of this size has enough heads and tokens to keep every core busy.
constexpr std::uintmax_t large_file_bytes = 16 << 20;

}  // namespace

void for_each_file(Index count, const std::function<std::filesystem::path(Index)>& file,
                   const std::function<void(Index)>& task, const std::function<void(Index, Index)>& progress) {
  std::vector<Index> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  const auto large = std::ranges::stable_partition(indices, [&](Index index) {
    std::error_code error;
    return std::filesystem::file_size(file(index), error) < large_file_bytes || error;
  });
  Index done = 0;
  const auto run = [&](Index position) {
    task(indices[position]);
#pragma omp critical(radiance_progress)
    if (progress) progress(++done, count);
  };
  const Index small = count - std::ssize(large);
  const Index together = small > 1 && 2 * small > omp_get_max_threads() ? small : 0;
#pragma omp parallel for schedule(dynamic) if (together > 0)
  for (Index position = 0; position < together; ++position) run(position);
  for (Index position = together; position < count; ++position) run(position);
}

Result unreadable(const std::filesystem::path& file, const std::exception& error) {
  const bool is_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  return {
      .subject = file.string(),
      .recorded = true,
      .verdict = {.status = Status::unreadable, .notes = {is_memory ? "there is too little memory" : error.what()}}};
}

ResultList::ResultList(Index count, bool lists_passes)
    : lists_passes_(lists_passes), moments_(count), results_(count) {}

void ResultList::enter(Index index, Result result) {
  moments_[index] = CallOrder(result.meta);
  Verdict& verdict = result.verdict;
  if (is_long()) {
    for (Finding& finding : verdict.findings) finding.map = {};
  }
  if (is_long() && !lists_passes_) {
    // One result stays to show that the report is of a comparison.
    if (verdict.status == Status::pass && result.bad_input.empty() && (index > 0 || result.other.empty())) {
#pragma omp critical(radiance_results)
      {
        unlisted_[result.op].add(verdict);
        unlisted_[result.op].layers.insert(moments_[index].layer);
      }
      return;
    }
    std::erase_if(result.meta, [](const auto& entry) {
      return !contains({"step", "layer", "rank", "source", "module", "architecture", "triton"}, entry.first);
    });
  }
  results_[index] = std::make_unique<Result>(std::move(result));
}

Result* ResultList::find(Index index) { return results_[index].get(); }

void ResultList::uncount(const Result& result) {
#pragma omp critical(radiance_results)
  unlisted_[result.op].add(result.verdict, -1);
}

std::vector<Index> ResultList::order() const {
  std::vector<Index> indices(moments_.size());
  std::iota(indices.begin(), indices.end(), 0);
  // Files that say nothing of when they were made, unreadable ones among them, come last.
  std::ranges::stable_sort(indices, {},
                           [&](Index index) { return std::pair(moments_[index] == CallOrder(), moments_[index]); });
  return indices;
}

std::vector<Index> ResultList::first_wrong(Index most) {
  std::vector<Index> indices = order();
  std::erase_if(indices, [&](Index index) { return find(index) == nullptr || !find(index)->verdict.is_wrong(); });
  std::ranges::stable_partition(indices, [&](Index index) { return find(index)->verdict.is_broken(); });
  indices.resize(std::min(std::ssize(indices), most));
  return indices;
}

Report ResultList::close() && {
  Report report{.unlisted = std::move(unlisted_)};
  report.results.reserve(results_.size() - std::ranges::count(results_, true, std::logical_not()));
  for (const Index index : order()) {
    if (const std::unique_ptr<Result> result = std::move(results_[index])) report.results.push_back(std::move(*result));
  }
  return report;
}

}  // namespace radiance
