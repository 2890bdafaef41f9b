#pragma once

#include "radiance/check/report.hpp"
#include "radiance/selftest/subject.hpp"

namespace radiance::selftest {

struct ScoreOptions {
  std::string backend = "emulator";
  std::optional<Index> cases;  ///< By default, those of any run.
  std::uint64_t seed = 0;
  /// With more than one, every run of every subject has a seed of its own.
  Index rounds = 1;
  Index jobs = 1;
  bool with_tolerance = true;
  std::function<void(Index done, Index total)> on_progress;
};

/// What became of one subject, over all rounds.
struct Outcome {
  std::string name;
  std::string op;
  std::optional<Kind> kind;
  std::optional<Incident> incident;
  Index runs = 0;
  Index failed_runs = 0;
  Index cases = 0;
  Index passed = 0;
  Index inconclusive = 0;
  Index longest_run = 0;  ///< In cases. A run ends at its first failure.
  double seconds = 0;     ///< Of processor time.
  std::optional<Result> failure;
  bool oracle_died = false;  ///< Which shows nothing either way.
  std::optional<bool> fails_tolerance;

  bool is_caught() const { return kind && failed_runs == runs; }
  bool is_false_alarm() const { return !kind && (failed_runs > 0 || oracle_died); }
  bool is_as_expected() const { return kind ? is_caught() : !is_false_alarm() && passed > 0; }
};

struct Score {
  std::string device;
  std::vector<Outcome> outcomes;

  bool ok() const;
};

/// Gives each subject the ordinary run, in a process of its own. Call it before using OpenMP or a GPU.
Score score(const Subjects& subjects, const ScoreOptions& options);

/// With `lists_all`, one line per subject too.
std::string to_text(const Score& score, bool lists_all);
std::string to_json(const Score& score);
/// One result per subject, which passes if the oracle was right about it.
Report to_report(const Score& score);

}  // namespace radiance::selftest
