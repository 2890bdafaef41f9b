// The setting `lengths` of a case line.
#pragma once

#include "radiance/core/region.hpp"
#include "radiance/core/settings.hpp"

namespace radiance {

/// One entry: "5", "5p" (padded), "5f" (fresh: no initial state), "5a2" (2 accepted) or "5c80" (after 80 cached
/// tokens). "5x100" stands for 100 of them.
struct SequencePlan {
  Index length = 1;
  bool padded = false;
  bool fresh = false;
  Index accepted = 1;  ///< 0 marks a discarded step. It has slots and rows of its own, as a live sequence has.
  Index cached = 0;

  bool live() const { return !padded && length > 0; }
  bool operator==(const SequencePlan&) const = default;
};

std::vector<SequencePlan> parse_lengths(std::string_view text);
std::string to_string(const std::vector<SequencePlan>& sequences);
inline std::vector<SequencePlan> lengths_of(const Settings& settings) { return parse_lengths(settings.at("lengths")); }
/// The text after `change` has been applied to each sequence.
std::string each_changed(const Settings& settings, const std::function<void(SequencePlan&)>& change);
/// Values that are one step simpler, the boldest first.
std::vector<std::string> simpler_lengths(const std::string& text);

}  // namespace radiance
