#pragma once

#include "command.hpp"
#include "radiance/jobs/case_choice.hpp"
#include "report_options.hpp"

namespace radiance::cli {

/// The flags that choose generated cases and say how they are run.
struct CaseOptions : CaseChoice {
  std::optional<Index> workers;
  std::string timeout;

  void declare(const Command& command);
  /// Throws an InputError for flags that contradict each other, and for a setting that none of the kernels has.
  void check(const std::vector<Kernel>& kernels) const;
  /// `command` reruns a case line of this kernel.
  KernelRun run_of(const Kernel& kernel, const JudgeOptions& judge, const std::string& command) const;
};

/// The value of --timeout, if it was given.
std::optional<double> parse_timeout(const std::string& text);

/// Shares a budget among the runs, and shows progress. After Ctrl-C it returns the cases that were done.
Report run_interruptibly(std::vector<KernelRun> runs, Device& device);
/// As ReportOptions::deliver. An interrupted run is printed but not written to files, where it might pass for a whole
/// one.
int deliver_run(const ReportOptions& reports, const Report& report);
bool was_interrupted();

}  // namespace radiance::cli
