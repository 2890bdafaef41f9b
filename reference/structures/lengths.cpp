#include "radiance/reference/lengths.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "radiance/core/drawing.hpp"
#include "radiance/core/error.hpp"

namespace radiance {
namespace {

constexpr Index largest_size = Index{1} << 30;
constexpr Index most_sequences = Index{1} << 20;

// Gives the sequence, and how many times it comes.
std::pair<SequencePlan, Index> parse_sequences(std::string_view entry) {
  SequencePlan sequence;
  Index count = 1;
  const char* cursor = entry.data();
  const char* const end = cursor + entry.size();
  const auto number = [&](Index& value, Index least) {
    const auto parsed = std::from_chars(cursor, end, value);
    cursor = parsed.ptr;
    return parsed.ec == std::errc() && value >= least && value <= largest_size;
  };
  bool is_valid = number(sequence.length, 0);
  while (is_valid && cursor != end) {
    const char flag = *cursor++;
    sequence.padded |= flag == 'p';
    sequence.fresh |= flag == 'f';
    is_valid = flag == 'a'   ? number(sequence.accepted, 0)
               : flag == 'c' ? number(sequence.cached, 0)
               : flag == 'x' ? number(count, 1)
                             : flag == 'p' || flag == 'f';
  }
  if (!is_valid)
    throw InputError(fmt::format("an entry of lengths looks like 5, 5p, 5f, 5a2, 5c80 or 5x100, not '{}'", entry));
  return {sequence, count};
}

// The entries that to_string writes: each long run of like sequences, and each other sequence.
std::vector<Span> runs_of(const std::vector<SequencePlan>& sequences) {
  constexpr Index shortest_run = 8;
  std::vector<Span> runs;
  for (Index begin = 0; begin < std::ssize(sequences); begin = runs.back().end()) {
    Index end = begin + 1;
    while (end < std::ssize(sequences) && sequences[end] == sequences[begin]) ++end;
    runs.push_back({begin, end - begin >= shortest_run ? end - begin : 1});
  }
  return runs;
}

}  // namespace

std::vector<SequencePlan> parse_lengths(std::string_view text) {
  std::vector<SequencePlan> sequences;
  for (const std::string& entry : split(text, ",")) {
    const auto [sequence, count] = parse_sequences(entry);
    if (std::ssize(sequences) + count > most_sequences)
      throw InputError(fmt::format("lengths has over {} sequences", most_sequences));
    sequences.insert(sequences.end(), count, sequence);
  }
  if (sequences.empty()) throw InputError("lengths needs at least one sequence");
  return sequences;
}

std::string to_string(const std::vector<SequencePlan>& sequences) {
  std::vector<std::string> entries;
  for (const Span run : runs_of(sequences)) {
    const SequencePlan& sequence = sequences[run.begin];
    entries.push_back(fmt::format("{}{}{}{}{}{}", sequence.length, sequence.padded ? "p" : "",
                                  sequence.fresh ? "f" : "",
                                  sequence.accepted != 1 ? fmt::format("a{}", sequence.accepted) : "",
                                  sequence.cached > 0 ? fmt::format("c{}", sequence.cached) : "",
                                  run.count > 1 ? fmt::format("x{}", run.count) : ""));
  }
  return join(entries, ",");
}

std::string each_changed(const Settings& settings, const std::function<void(SequencePlan&)>& change) {
  std::vector<SequencePlan> sequences = lengths_of(settings);
  std::ranges::for_each(sequences, change);
  return to_string(sequences);
}

std::vector<std::string> simpler_lengths(const std::string& text) {
  const std::vector<SequencePlan> sequences = parse_lengths(text);
  const Index count = std::ssize(sequences);
  std::vector<std::string> results;
  const auto offer_without = [&](Index begin, Index dropped) {
    std::vector<SequencePlan> rest = sequences;
    rest.erase(rest.begin() + begin, rest.begin() + begin + dropped);
    results.push_back(to_string(rest));
  };
  const std::vector<Span> runs = runs_of(sequences);
  // A crowd is made uniform first.
  if (std::ssize(runs) < count && runs.size() > 1) results.push_back(to_string(std::vector<SequencePlan>(count)));
  for (Index dropped = count / 2; dropped > 0; dropped /= 2) {
    for (Index begin = 0; begin + dropped <= count; begin += dropped) {
      const auto run = std::ranges::find_if(runs, [&](Span candidate) { return begin < candidate.end(); });
      // Within a run, it makes no difference where.
      if (begin - dropped < run->begin || begin + dropped > run->end()) offer_without(begin, dropped);
    }
  }
  for (const Span run : runs) {
    const SequencePlan& sequence = sequences[run.begin];
    const auto offer = [&](auto field, auto value) {
      std::vector<SequencePlan> changed = sequences;
      for (Index n = run.begin; n < run.end(); ++n) changed[n].*field = value;
      results.push_back(to_string(changed));
    };
    for (const Index length : smaller_numbers(sequence.length, 1)) offer(&SequencePlan::length, length);
    for (const Index accepted : smaller_numbers(sequence.accepted, 1)) offer(&SequencePlan::accepted, accepted);
    for (const Index cached : smaller_numbers(sequence.cached, 0)) offer(&SequencePlan::cached, cached);
    if (sequence.accepted == 0) offer(&SequencePlan::accepted, 1);
    if (sequence.padded) offer(&SequencePlan::padded, false);
    if (sequence.fresh) offer(&SequencePlan::fresh, false);
  }
  return results;
}

}  // namespace radiance
