// What `check` and `compare` share: one pass over many files, in parallel and in little memory.
#pragma once

#include "../report/digest.hpp"
#include "radiance/check/call_order.hpp"
#include "radiance/check/recorded.hpp"

namespace radiance {

/// Up to this many results are kept whole. Of more, only those that a report draws have their maps.
inline constexpr Index most_kept_whole = 64;

/// Calls `task` with each index below `count`. Small files run side by side; a large one runs alone, so that it has all
/// cores and all memory. `task` must not throw.
void for_each_file(Index count, const std::function<std::filesystem::path(Index)>& file,
                   const std::function<void(Index)>& task, const std::function<void(Index, Index)>& progress = {});

Result unreadable(const std::filesystem::path& file, const std::exception& error);

/// Gathers results from any thread, in any order.
class ResultList {
 public:
  ResultList(Index count, bool lists_passes);

  bool is_long() const { return std::ssize(moments_) > most_kept_whole; }
  /// Replaces an earlier result of that index.
  void enter(Index index, Result result);
  /// Null for a pass that was only counted.
  Result* find(Index index);
  /// Takes a pass out of the count, so that it can be entered anew.
  void uncount(const Result& result);
  const CallOrder& moment(Index index) const { return moments_[index]; }
  /// Every index, by moment.
  std::vector<Index> order() const;
  /// The first `most` indices, by moment, whose results are wrong. Coarse ones come last.
  std::vector<Index> first_wrong(Index most);
  Report close() &&;

 private:
  bool lists_passes_;
  std::vector<CallOrder> moments_;
  std::vector<std::unique_ptr<Result>> results_;
  std::map<std::string, Passes> unlisted_;
};

}  // namespace radiance
