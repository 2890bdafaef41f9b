#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "file_batch.hpp"
#include "radiance/core/error.hpp"

namespace radiance {
namespace {

namespace fs = std::filesystem;

constexpr Index absent = -1;

// What lines a file up with one on the other side.
struct Entry {
  std::string name;  // Within the folder, without the extension.
  std::string op;
  CallOrder moment;
  bool is_readable = false;
  bool is_paired = false;
};

struct Pair {
  Index left = absent;
  Index right = absent;
};

std::vector<Entry> entries_of(const Side& side, const Recordings& recordings) {
  std::vector<Entry> entries(side.files.size());
  const auto list = [&](Index index) {
    Entry& entry = entries[index];
    entry.name = side.files[index].lexically_relative(side.folder).replace_extension().string();
    try {
      const Capture capture = recordings.read(side.files[index]);
      entry = {entry.name, capture.op, CallOrder(capture.meta), true};
    } catch (const std::exception&) {
      return;  // It is reported when its turn comes.
    }
  };
  for_each_file(std::ssize(entries), [&](Index index) { return side.files[index]; }, list, recordings.progress);
  return entries;
}

std::vector<Pair> line_up(std::vector<Entry> left, std::vector<Entry> right) {
  std::vector<Pair> pairs;
  // Among the files that share a key, the first call goes with the first. An empty key pairs with nothing.
  const auto pair_by = [&](const std::function<std::string(const Entry&)>& key_of) {
    std::map<std::string, std::array<std::vector<Index>, 2>> by_key;
    for (const int side : {0, 1}) {
      const std::vector<Entry>& entries = side == 0 ? left : right;
      for (Index index = 0; index < std::ssize(entries); ++index) {
        if (!entries[index].is_paired) by_key[key_of(entries[index])][side].push_back(index);
      }
    }
    by_key.erase("");
    for (auto& [key, sides] : by_key) {
      std::ranges::stable_sort(sides[0], {}, [&](Index index) { return left[index].moment; });
      std::ranges::stable_sort(sides[1], {}, [&](Index index) { return right[index].moment; });
      for (std::size_t i = 0; i < std::min(sides[0].size(), sides[1].size()); ++i) {
        pairs.push_back({sides[0][i], sides[1][i]});
        left[sides[0][i]].is_paired = right[sides[1][i]].is_paired = true;
      }
    }
  };
  const auto order_and_op = [](const Entry& entry) {
    return fmt::format("{} {} {} {}", std::max<Index>(entry.moment.rank, 0), entry.moment.step, entry.moment.layer,
                       entry.op);
  };
  std::set<std::string> broken;
  for (const std::vector<Entry>* entries : {&left, &right}) {
    for (const Entry& entry : *entries) {
      if (!entry.is_readable) broken.insert(entry.name);
    }
  }
  pair_by([&](const Entry& entry) { return broken.contains(entry.name) ? entry.name : ""; });
  pair_by([&](const Entry& entry) { return entry.moment.step >= 0 ? order_and_op(entry) : ""; });
  const std::size_t before_names = pairs.size();
  pair_by([&](const Entry& entry) { return entry.moment.step < 0 ? entry.name : ""; });
  // Folders that share no name can only be lined up by their order.
  if (pairs.size() == before_names)
    pair_by([&](const Entry& entry) { return entry.op.empty() ? "" : order_and_op(entry); });

  for (Index index = 0; index < std::ssize(left); ++index) {
    if (!left[index].is_paired) pairs.push_back({.left = index});
  }
  std::ranges::sort(pairs, {}, &Pair::left);
  for (Index index = 0; index < std::ssize(right); ++index) {
    if (!right[index].is_paired) pairs.push_back({.right = index});
  }
  return pairs;
}

// Each side is judged on its own inputs.
std::vector<std::string> nearness(const Capture& left, const Capture& right) {
  std::array<Verdict, 2> verdicts;
  std::array<double, 2> errors{};
  for (const int side : {0, 1}) {
    const Capture& capture = side == 0 ? left : right;
    verdicts[side] = judge_recorded(capture, recorded_call(capture), {.explain = false});
    for (const OutputSummary& output : verdicts[side].outputs)
      errors[side] += std::isnan(output.relative_l2) ? HUGE_VAL : output.relative_l2;
  }
  const auto score = [&](int side) { return std::pair(verdicts[side].is_wrong(), errors[side]); };
  std::vector<std::string> notes{fmt::format("{} is nearer the reference. Verdicts: A {}, B {}",
                                             score(0) == score(1)  ? "neither"
                                             : score(0) < score(1) ? "A"
                                                                   : "B",
                                             name(verdicts[0].status), name(verdicts[1].status))};
  for (std::size_t i = 0; i < verdicts[0].outputs.size(); ++i) {
    const OutputSummary& first = verdicts[0].outputs[i];
    const OutputSummary& second = verdicts[1].outputs[i];
    if (first.relative_l2 == second.relative_l2) continue;
    notes.push_back(fmt::format("relative L2 error of {} against the reference: A {:.3g}, B {:.3g}", first.operand,
                                first.relative_l2, second.relative_l2));
  }
  return notes;
}

class Comparer {
 public:
  Comparer(const Side& left, const Side& right, const Recordings& recordings, const CompareOptions& options)
      : left_(left), right_(right), recordings_(recordings), options_(options) {
    if (left.folder.empty() && right.folder.empty()) return;
    std::array entries{entries_of(left, recordings), entries_of(right, recordings)};
    for (const int side : {0, 1}) {
      for (const Entry& entry : entries[side]) {
        Index& last = last_steps_[side].emplace(entry.moment.rank, -1).first->second;
        last = std::max(last, entry.moment.step);
      }
    }
    pairs_ = line_up(std::move(entries[0]), std::move(entries[1]));
  }

  Report run() const {
    ResultList list(std::ssize(pairs_), recordings_.lists_passes);
    const bool is_alone = pairs_.size() == 1;
    const CompareOptions first_pass{options_.max_ulp, options_.detail && !list.is_long()};
    for_each_file(
        std::ssize(pairs_), [&](Index index) { return first_file(index); },
        [&](Index index) { list.enter(index, compare(index, first_pass, is_alone)); }, recordings_.progress);
    // Only the first differences are worth a reference each: the later ones follow from them.
    const std::vector<Index> first = list.first_wrong(is_alone                             ? 0
                                                      : options_.detail || !list.is_long() ? most_failures_drawn
                                                                                           : 3);
    for_each_file(
        std::ssize(first), [&](Index i) { return first_file(first[i]); },
        [&](Index i) { *list.find(first[i]) = compare(first[i], options_, true); });
    if (!first.empty()) name_last_match(list, first.front());
    return std::move(list).close();
  }

 private:
  // If the runs part in a call that was not recorded, it lies between this one and the last that matched.
  void name_last_match(ResultList& list, Index differing) const {
    std::string& inputs = list.find(differing)->bad_input;
    if (inputs.empty() || list.moment(differing).step < 0) return;
    Index last = absent;
    for (const Index index : list.order()) {
      if (index == differing) break;
      const bool matched = list.find(index) == nullptr || list.find(index)->verdict.status == Status::pass;
      if (matched && list.moment(index).rank == list.moment(differing).rank) last = index;
    }
    if (last != absent)
      inputs += ". The last call that matched is " + call_name(compare(last, {options_.max_ulp}, false));
  }

  fs::path first_file(Index index) const {
    return pairs_[index].left != absent ? left_.files[pairs_[index].left] : right_.files[pairs_[index].right];
  }

  Result compare(Index index, const CompareOptions& options, bool asks_reference) const {
    const Pair pair = pairs_[index];
    fs::path file = first_file(index);
    try {
      const Capture first = recordings_.read(file);
      if (pair.left == absent || pair.right == absent) return lone_call(first, file, pair.left != absent);
      file = right_.files[pair.right];
      const Capture second = recordings_.read(file);
      Result result = compare_captures(first, second, options);
      result.subject = first_file(index).string();
      result.other = file.string();
      if (asks_reference && result.verdict.is_wrong() && first.op == second.op) add_nearness(first, second, result);
      if (!left_.folder.empty())
        std::erase_if(result.differences, [](const Difference& each) { return each.differing == 0 && each.matches(); });
      return result;
    } catch (const std::exception& error) {
      return unreadable(file, error);
    }
  }

  Result lone_call(const Capture& capture, const fs::path& file, bool is_left) const {
    Result result{.op = capture.op,
                  .subject = (is_left ? file : left_.folder).string(),
                  .recorded = true,
                  .meta = capture.meta,
                  .other = (is_left ? right_.folder : file).string()};
    const CallOrder moment(capture.meta);
    const std::map<Index, Index>& last_steps = last_steps_[is_left ? 1 : 0];
    const bool is_late = !last_steps.contains(moment.rank) || moment.step >= last_steps.at(moment.rank);
    if (is_late && (is_left ? right_ : left_).is_cut_short) {
      result.verdict = {.status = Status::inconclusive,
                        .notes = {fmt::format("{} was cut short before this call", is_left ? "B" : "A")}};
      return result;
    }
    result.verdict.add({"missing", "", fmt::format("only {} has this call", is_left ? "A" : "B")});
    return result;
  }

  static void add_nearness(const Capture& left, const Capture& right, Result& result) {
    try {
      for (std::string& note : nearness(left, right)) result.verdict.notes.push_back(std::move(note));
    } catch (const InputError&) {
      return;  // Plain tensors and unknown ops have no reference, as compare_captures has noted.
    }
  }

  const Side& left_;
  const Side& right_;
  const Recordings& recordings_;
  const CompareOptions& options_;
  std::vector<Pair> pairs_{{0, 0}};
  std::array<std::map<Index, Index>, 2> last_steps_;  // Of each side, by rank.
};

}  // namespace

Report compare_sides(const Side& left, const Side& right, const Recordings& recordings, const CompareOptions& options) {
  return Comparer(left, right, recordings, options).run();
}

}  // namespace radiance
