#include "diagnose.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "radiance/check/execute.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/plan.hpp"

namespace radiance {
namespace {

// What it means that a case passes once a setting has its simplest value.
const Settings meanings{
    {"extra_rows", "passes without trailing pad rows"},
    {"spare_slots", "passes when the pool has no unused slots"},
    {"values", "passes on ordinary values"},
    {"poison", "passes with the other poison, so it reads memory that must not matter"},
    {"fence", "passes without guard pages, so it reads outside an operand and ignores what it finds"},
    {"slot_reach", "passes when the slots lie early in the pool, so a slot's offset overflows 32 bits"},
    {"scratch", "passes when the scratch is zeroed, so it reads scratch that it has not written"},
    {"launch", "passes when launched directly and alone"},
    {"repeats", "passes on a single run, so it is a race or depends on what the last run left"},
    {"wave", "passes with waves of 32, so it assumes that wave size"},
    {"thread_order", "passes when blocks and threads run in order, so it is a race"}};

class Diagnosis {
 public:
  Diagnosis(const Narrowing& serves, const std::function<bool(const Case&)>& passes)
      : serves_(serves), passes_(passes) {}

  std::vector<std::string> notes;

  // Shrinking has removed whatever plays no part, so each setting that is left is a suspect.
  void try_settings(const Case& smallest, const Verdict& verdict) {
    for (const SettingSpec& spec : setting_specs(*smallest.op)) {
      const std::string& value = smallest.settings.at(spec.name);
      if (value == spec.simplest || spec.name == "seed" || spec.name == "law") continue;
      // The first launch follows nothing and replays nothing. It only has other values.
      if (spec.name == "launch" && contains(verdict.marks, mark::first_launch)) continue;
      if (spec.name == "lengths") {
        try_lengths(smallest);
      } else if (const auto axis = smallest.op->find_axis(spec.name)) {
        const std::string less = std::to_string(smallest.integer(spec.name) - (*smallest.op)[*axis].multiple);
        attempt(smallest, spec.name, less, fmt::format("the shrunk case passes with {}={}", spec.name, less));
      } else {
        attempt(smallest, spec.name, spec.simplest, meaning(smallest, spec));
      }
    }
  }

  // A size is blamed only if several multiples pass, since one could do so by luck.
  void try_whole_tiles(const Case& failing) {
    for (const AxisSpec& axis : failing.op->axes) {
      if (axis.kind != AxisKind::free || axis.max < 64) continue;
      const Index size = failing.integer(axis.name);
      for (const Index tile : {8, 16, 32, 64, 128, 256}) {
        const auto passes_at = [&](Index tiles) {
          return passes_with(failing, axis.name, std::to_string((ceil_div(size, tile) + tiles) * tile));
        };
        if (tile > axis.max / 2 || tile % axis.multiple != 0 || size % tile == 0 || !passes_at(0) || !passes_at(1))
          continue;
        notes.push_back(fmt::format(
            "passes when {} is a multiple of {}, so look at the last partial tile, or at the alignment of rows",
            axis.name, tile));
        break;
      }
    }
  }

  void try_whole_chunks(const Case& failing, const Finding& finding) {
    if (!failing.op->batch || failing.op->batch->longest < 64) return;
    const Index chunk = failing.op->batch->chunk > 0 ? failing.op->batch->chunk : 64;
    std::vector<SequencePlan> sequences = parse_lengths(failing.settings.at("lengths"));
    const bool only_tails = touches_only_tails(failing, sequences, chunk, finding);
    for (SequencePlan& sequence : sequences) sequence.length = round_up(sequence.length, chunk);
    attempt(failing, "lengths", to_string(sequences),
            fmt::format("{}passes when every length is a multiple of {}",
                        only_tails ? "only the last partial chunk is wrong: it " : "", chunk));
  }

 private:
  static std::string meaning(const Case& smallest, const SettingSpec& spec) {
    const std::string& value = smallest.settings.at(spec.name);
    if (spec.name.ends_with(".layout")) {
      const bool is_far = parse_layout(value).pitch > Index{1} << 24;
      return fmt::format("passes when {} is dense, rather than {}{}", spec.name.substr(0, spec.name.rfind('.')), value,
                         is_far ? ", so an offset overflows 32 bits" : "");
    }
    const auto found = meanings.find(spec.name);
    if (found == meanings.end())
      return fmt::format("passes with {}={}, rather than {}", spec.name, spec.simplest, value);
    if (spec.name != "launch") return found->second;
    return found->second +
           (value == "graph" ? ", so a value is baked in at capture or cached by address, or some work is not captured"
                             : ", so it depends on the call before it");
  }

  // As far as the map of bad cells can tell: each bad row of cells reaches into a partial chunk.
  static bool touches_only_tails(const Case& failing, const std::vector<SequencePlan>& sequences, Index chunk,
                                 const Finding& finding) {
    const auto operand = failing.op->find_operand(finding.operand);
    const CellMap& map = finding.map;
    if (!operand || failing.op->leading_kind((*failing.op)[*operand]) != AxisKind::tokens || map.cells.empty())
      return false;
    std::vector<bool> has_tail(map.rows);
    Index row = 0;
    for (const SequencePlan& sequence : sequences) {
      for (Index token = 0; token < sequence.length && row < map.row_extent; ++token, ++row) {
        if (token >= sequence.length / chunk * chunk) has_tail[row * map.rows / map.row_extent] = true;
      }
    }
    for (Index cell = 0; cell < std::ssize(map.cells); ++cell) {
      if (map.cells[cell] > 0 && !has_tail[cell / map.columns]) return false;
    }
    return true;
  }

  void try_lengths(const Case& smallest) {
    const auto without = [&](const char* note, auto change) {
      std::vector<SequencePlan> sequences = parse_lengths(smallest.settings.at("lengths"));
      std::ranges::for_each(sequences, change);
      attempt(smallest, "lengths", to_string(sequences), note);
    };
    without("passes without padded sequences", [](SequencePlan& sequence) { sequence.padded = false; });
    without("passes when every sequence has a history", [](SequencePlan& sequence) { sequence.fresh = false; });
    without("passes when num_accepted is 1", [](SequencePlan& sequence) { sequence.accepted = 1; });
    without("passes without empty sequences",
            [](SequencePlan& sequence) { sequence.length = std::max<Index>(sequence.length, 1); });
  }

  bool passes_with(const Case& failing, const std::string& name, const std::string& value) const {
    const std::vector<std::string>* served = allowed_values(serves_, name);
    if (value == failing.settings.at(name) || (served != nullptr && !contains(*served, value))) return false;
    const Case changed = failing.with(name, value);
    return is_consistent(changed) && passes_(changed);
  }

  void attempt(const Case& failing, const std::string& name, const std::string& value, const std::string& note) {
    if (passes_with(failing, name, value)) notes.push_back(note);
  }

  const Narrowing& serves_;
  const std::function<bool(const Case&)>& passes_;
};

}  // namespace

std::vector<std::string> diagnose(const Case& failing, const Finding& finding, const Case& smallest,
                                  const Verdict& verdict, const Narrowing& serves,
                                  const std::function<bool(const Case&)>& passes) {
  Diagnosis diagnosis(serves, passes);
  if (finding.worst && std::isnan(finding.worst->value()) && std::isnan(finding.worst->expected)) {
    diagnosis.notes.emplace_back(
        "one NaN became another, so it rewrites memory that must keep its bits, as a conversion or a scatter over a "
        "whole pool does. Write only the slots in use");
  }
  diagnosis.try_settings(smallest, verdict);
  diagnosis.try_whole_chunks(failing, finding);
  // Other sizes give other strides, which would pass for whole tiles.
  const auto is_strided = [](const auto& setting) {
    return setting.first.ends_with(".layout") && setting.second != "dense";
  };
  if (std::ranges::none_of(smallest.settings, is_strided)) diagnosis.try_whole_tiles(failing);
  return diagnosis.notes;
}

}  // namespace radiance
