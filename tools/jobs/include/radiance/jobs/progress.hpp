// How a long job shows that it is alive, and how long it has to go.
#pragma once

#include <chrono>

#include "radiance/check/run.hpp"

namespace radiance {

/// Given a state such as "12 of 200 cases, 0 failed", and the share of the job that is done. That is 1 only at its end.
using ShowProgress = std::function<void(const std::string& state, double share)>;

/// Says nothing for 2 s. Then it rewrites one line on a terminal, or adds an occasional line to a log.
class ProgressLine {
 public:
  explicit ProgressLine(bool is_terminal) : is_terminal_(is_terminal) {}

  /// What to write to standard error, `seconds` into the job. A share of 1 clears the line.
  std::string update(double seconds, const std::string& state, double share);

 private:
  bool is_terminal_;
  bool has_line_ = false;
  double due_ = 2;
};

/// Counts what a job has done, and passes that on a few times a second.
class Tally {
 public:
  /// The job ends after `total` of the unit, or after `seconds` if that comes first.
  Tally(std::string unit, Index total, ShowProgress show, std::optional<double> seconds = {});
  Tally(const Tally&) = delete;
  Tally& operator=(const Tally&) = delete;
  ~Tally();

  /// `count` is more than 1 if some are passed over.
  void add(bool has_failed, Index count = 1);
  Index done() const { return done_; }
  /// The same isolation, which also keeps the time going while a verdict is awaited.
  Isolation ticking(Isolation isolation);

 private:
  void tick();

  std::string unit_;
  Index total_;
  ShowProgress show_;
  std::optional<double> seconds_;
  Index done_ = 0;
  Index failed_ = 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double due_ = 0;
};

/// As run_kernels.
Report run_with_progress(std::vector<KernelRun> runs, Device& device, const ShowProgress& show);

}  // namespace radiance
