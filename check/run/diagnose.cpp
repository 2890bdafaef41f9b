#include "diagnose.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "radiance/check/execute.hpp"
#include "radiance/core/error.hpp"
#include "radiance/core/structure.hpp"
#include "radiance/fixtures/plan.hpp"

namespace radiance {
namespace {

// What it means that a case passes once a setting has its simplest value.
const Settings meanings{
    {"values", "passes on ordinary values"},
    {"poison", "passes with the other poison, so it reads memory that must not matter"},
    {"fence", "passes without guard pages, so it reads outside an operand and ignores what it finds"},
    {"slot_reach", "passes when the slots lie early in the pool, so a slot's offset overflows 32 bits"},
    {"scratch", "passes when the scratch is zeroed, so it reads scratch that it has not written"},
    {"launch", "passes when launched directly and alone"},
    {"repeats", "passes on a single run, so it is a race or depends on what the last run left"},
    {"wave", "passes with waves of 32, so it assumes that wave size"},
    {"thread_order", "passes when blocks and threads run in order, so it is a race"}};

std::vector<Probe> probes_of(const Case& failing) {
  std::vector<Probe> probes;
  for (const auto& structure : failing.op->structures)
    std::ranges::move(structure->probes(failing.settings), std::back_inserter(probes));
  return probes;
}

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
      if (spec.simpler) {
        for (const Probe& probe : probes_of(smallest)) {
          if (probe.setting == spec.name && !probe.axis) attempt(smallest, spec.name, probe.value, probe.note);
        }
      } else if (const auto axis = smallest.op->find_axis(spec.name)) {
        const std::string less = std::to_string(smallest.integer(spec.name) - (*smallest.op)[*axis].multiple);
        attempt(smallest, spec.name, less, fmt::format("the shrunk case passes with {}={}", spec.name, less));
      } else {
        attempt(smallest, spec.name, spec.simplest, meaning(smallest, spec));
      }
    }
  }

  // A size is blamed only if several multiples pass and the sizes between them do not, since other values could pass by
  // luck.
  void try_whole_tiles(const Case& failing) {
    for (const AxisSpec& axis : failing.op->axes) {
      if (!axis.is_free() || axis.max < 64) continue;
      const Index size = failing.integer(axis.name);
      for (const Index tile : {8, 16, 32, 64, 128, 256}) {
        const auto passes_at = [&](Index tiles) {
          return passes_with(failing, axis.name, std::to_string((ceil_div(size, tile) + tiles) * tile));
        };
        if (tile > axis.max / 2 || tile % axis.multiple != 0 || size % tile == 0 || !passes_at(0) || !passes_at(1))
          continue;
        const auto passes_beyond = [&](Index tiles) {
          return passes_with(failing, axis.name, std::to_string(size + tiles * tile));
        };
        if (passes_beyond(1) || passes_beyond(2)) continue;
        notes.push_back(fmt::format(
            "passes when {} is a multiple of {}, so look at the last partial tile, or at the alignment of rows",
            axis.name, tile));
        break;
      }
    }
  }

  void try_whole_tails(const Case& failing, const Finding& finding) {
    for (const Probe& probe : probes_of(failing)) {
      if (!probe.axis) continue;
      attempt(failing, probe.setting, probe.value,
              touches_only_tails(failing, probe, finding) ? probe.note_if_only_tails : probe.note);
    }
  }

 private:
  static std::string meaning(const Case& smallest, const SettingSpec& spec) {
    const std::string& value = smallest.settings.at(spec.name);
    if (spec.name.ends_with(".layout")) {
      const bool is_far = parse_layout(value).pitch > Index{1} << 24;
      return fmt::format("passes when {} is dense, rather than {}{}", spec.name.substr(0, spec.name.rfind('.')), value,
                         is_far ? ", so an offset overflows 32 bits" : "");
    }
    if (!spec.meaning.empty()) return spec.meaning;
    const auto found = meanings.find(spec.name);
    if (found == meanings.end())
      return fmt::format("passes with {}={}, rather than {}", spec.name, spec.simplest, value);
    if (spec.name != "launch") return found->second;
    return found->second +
           (value == "graph" ? ", so a value is baked in at capture or cached by address, or some work is not captured"
                             : ", so it depends on the call before it");
  }

  // As far as the map of bad cells can tell: each bad row of cells reaches into a partial tile.
  static bool touches_only_tails(const Case& failing, const Probe& probe, const Finding& finding) {
    const auto operand = failing.op->find_operand(finding.operand);
    const CellMap& map = finding.map;
    if (!operand || (*failing.op)[*operand].forms[0].find(*probe.axis) != 0 || map.cells.empty()) return false;
    std::vector<bool> has_tail(map.rows);
    for (const Span tail : probe.tails) {
      for (Index row = tail.begin; row < std::min(tail.end(), map.row_extent); ++row)
        has_tail[row * map.rows / map.row_extent] = true;
    }
    for (Index cell = 0; cell < std::ssize(map.cells); ++cell) {
      if (map.cells[cell] > 0 && !has_tail[cell / map.columns]) return false;
    }
    return true;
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
  diagnosis.try_whole_tails(failing, finding);
  // Other sizes give other strides, which would pass for whole tiles.
  const auto is_strided = [](const auto& setting) {
    return setting.first.ends_with(".layout") && setting.second != "dense";
  };
  if (std::ranges::none_of(smallest.settings, is_strided)) diagnosis.try_whole_tiles(failing);
  return diagnosis.notes;
}

}  // namespace radiance
