// What the text, JUnit and HTML reports say alike. The strings are raw: each report escapes them in its own way.
#pragma once

#include <array>
#include <set>

#include "radiance/check/report.hpp"

namespace radiance {

inline constexpr Index most_failures_drawn = 24;

/// Counts by status.
struct Counts {
  std::array<Index, 7> values{};

  Index& operator[](Status status) { return values[static_cast<std::size_t>(status)]; }
  Index operator[](Status status) const { return values[static_cast<std::size_t>(status)]; }
  Index wrong() const { return (*this)[Status::fail] + (*this)[Status::crashed]; }
};

/// The results of one kernel, or the recorded calls of one op.
struct Group {
  std::string name;
  Counts counts;
  double margin = 1;  ///< The least of a pass.
  std::set<Basis> bases;
  std::vector<const Result*> results;
  std::map<std::string, Index> notes;  ///< How many passes had each.

  Status status() const;
};

/// Kernels in the order run; the ops of recorded calls by name.
std::vector<Group> groups_of(const Report& report);
Counts counts_of(const Report& report);
bool is_comparison(const Report& report);
/// "12 passed, 1 failed, 3 declined"
std::string totals(const Counts& counts, bool comparison);
/// "PASS", "FAIL", "DIFFER"
std::string status_word(const Result& result);
/// "step 3, layer 5, rank 0, gdn_decode"
std::string call_name(const Result& result);
/// "exact, proven"
std::string basis_names(const Group& group);

/// What a report opens with.
struct Lead {
  const Result* result;
  std::string title;
  std::string where;  ///< Request, token and head.
  std::string cause;
  std::string source;                   ///< What computed it, and on what.
  const Result* first_wrong = nullptr;  ///< If bad input came before any failure.
};
/// None if nothing is bad, or if a lone call has nothing to add to its own verdict.
std::optional<Lead> lead_of(const Report& report);

/// "--accept l2norm:coarse"
std::string accept_flags(const std::vector<std::string>& entries);
/// "3 coarse results, with a relative L2 error of up to 0.004". Empty if there is none.
std::string describe_coarse(const std::vector<const Result*>& results);
std::string describe_coarse(const Report& report);
/// "in 3 passes: RULE"
std::vector<std::string> unchecked_lines(const Report& report);

/// "3 passes: NOTE", the commonest first.
std::vector<std::string> notes_of_passes(const Group& group);
/// The features that no passing case of a kernel had.
std::vector<std::string> coverage_gaps(const Report& report, const std::string& kernel);

/// "0", "1", "2-3", "4-7"
std::string ulp_bucket(std::size_t bucket);
/// "value 1.5 (0x3fc0), accepted [1.25, 1.375], 16 ULPs from the reference 1.3"
std::string describe_value(const Element& element);
std::string describe_pair(const ElementPair& pair, Format format);
/// Named figures: {"relative L2", "0.0012"}.
std::vector<std::pair<std::string, std::string>> figures_of(const Difference& difference);

/// Text as the content of an XML or HTML element, or of a quoted attribute. Line breaks are spelt out.
std::string markup(std::string_view text);
/// The same, but lines stay lines.
std::string markup_lines(std::string_view text);

}  // namespace radiance
