#pragma once

#include <optional>
#include <string>
#include <vector>

#include "radiance/core/tensor.hpp"

namespace radiance {

/// A result is coarse if it fits no accepted recipe, but 16-bit arithmetic in the right formula explains it.
enum class Status : std::uint8_t { pass, fail, crashed, inconclusive, declined, unreadable, coarse };
/// What a verdict rests on, from the firmest.
enum class Basis : std::uint8_t { exact, proven, statistical };

std::string_view name(Status status);
std::string_view name(Basis basis);

/// One wrong element.
struct Element {
  Shape index;
  std::string place;  ///< "sequence 2, token 5 (row 17), channel 31"
  Format format = Format::f32;
  std::uint64_t bits = 0;
  double expected = 0;  ///< The reference's midpoint.
  double low = 0;       ///< The accepted range.
  double high = 0;
  std::optional<std::uint64_t> ulps;  ///< From the rounded midpoint. None between NaN and a number.

  double value() const { return decode(format, bits); }
};

/// An operand as a grid of at most 64 by 64 cells: its first axis down, and the others across.
struct CellMap {
  static constexpr Index largest_side = 64;

  std::string row_label;
  std::string column_label;
  Index row_extent = 0;  ///< In elements.
  Index column_extent = 0;
  Index rows = 0;  ///< In cells.
  Index columns = 0;
  std::vector<double> cells;
  Index column_group = 1;  ///< Elements across per position of the second axis, such as the size of a head.
};

/// One way in which one operand is wrong. Shrinking keeps the kind and the operand.
struct Finding {
  std::string
      kind;  ///< value, noise, rounding, truncation, gain, ulp-limit, bits, pad-row, other-slot, input, guard, crash
  std::string operand;
  std::string summary;
  Basis basis = Basis::exact;
  Index count = 0;  ///< Of wrong elements.
  std::optional<Element> worst;
  CellMap map;  ///< Wrong elements per cell.
};

/// How near one output is to the reference.
struct OutputSummary {
  std::string operand;
  Index checked = 0;
  Index misrounded = 0;  ///< Allowed or not, they differ from the correctly rounded value.
  Index unbounded = 0;
  double ulps = 0;  ///< The largest distance from the correctly rounded value.
  double relative_l2 = 0;
  double margin = 1;  ///< The share of the allowed error that was left, where least was.
  /// With JudgeOptions::detail: each cell's largest distance from the correctly rounded value, in ULPs; and how many
  /// elements are 0, 1, 2 to 3, 4 to 7, ... ULPs from it.
  CellMap heat;
  std::vector<Index> ulp_histogram;
};

struct Verdict {
  Status status = Status::pass;
  Basis basis = Basis::exact;
  std::string recipe;
  double margin = 1;
  std::vector<Finding> findings;
  std::vector<OutputSummary> outputs;
  std::vector<std::string> notes;      ///< Likely causes, what was not checked, or why the kernel declined.
  std::vector<std::string> marks;      ///< Facts that code acts on, by name, so that none depends on a note's wording.
  std::vector<std::string> unchecked;  ///< Those of the notes that name a rule which could not be checked.
  std::string accept;                  ///< Of a coarse result: the entry of JudgeOptions::accept with which it passes.

  /// Whether it makes the exit code 1.
  bool is_wrong() const { return is_broken() || status == Status::coarse; }
  /// Whether it is worse than coarse.
  bool is_broken() const { return status == Status::fail || status == Status::crashed; }
  /// Makes the verdict a failure.
  void add(Finding finding);
};

}  // namespace radiance
