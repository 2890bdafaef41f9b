#pragma once

#include "radiance/check/report.hpp"
#include "radiance/selftest/subject.hpp"

namespace radiance::selftest {

struct ScoreOptions {
  std::optional<Index> cases;  ///< By default, those of any run.
  std::uint64_t seed = 0;
  /// With more than one, every run of every subject has a seed of its own.
  Index rounds = 1;
  std::optional<Index> jobs;   ///< Worker processes.
  bool with_tolerance = true;  ///< On the emulator only.
  std::function<void(Index done, Index total)> on_progress;
};

/// What became of one subject, over all rounds.
struct Outcome {
  std::string name;
  std::string op;
  std::optional<Kind> kind;
  std::optional<Incident> incident;
  bool is_generated = false;
  bool is_blind_spot = false;
  std::string expected;  ///< The findings that count as catching it, in words.
  Index runs = 0;
  Index catches = 0;  ///< The runs that failed with such a finding.
  Index cases = 0;
  Index passed = 0;
  Index inconclusive = 0;
  Index longest_run = 0;  ///< In cases. A run ends at its first failure.
  std::vector<Result> failures;
  std::optional<bool> fails_tolerance;

  bool is_caught() const { return kind && catches == runs; }
  /// Few pairs of triggers may be missed, since nobody checked that a run can afford them.
  bool is_pair() const { return is_generated && kind == Kind::dispatch; }
  bool is_false_alarm() const { return !kind && !failures.empty(); }
  bool is_as_expected() const { return kind ? is_caught() || is_blind_spot : !is_false_alarm() && passed > 0; }
};

struct Score {
  std::string device;
  std::vector<Outcome> outcomes;

  /// Every outcome is as expected, but for up to 5% of the runs on pairs of triggers.
  bool ok() const;
};

/// Gives each subject the ordinary run.
Score score(const Subjects& subjects, Device& device, const ScoreOptions& options);

/// With `lists_all`, one line per subject too.
std::string to_text(const Score& score, bool lists_all);
std::string to_json(const Score& score);
/// One result per subject, which passes if the oracle was right about it.
Report to_report(const Score& score);

}  // namespace radiance::selftest
