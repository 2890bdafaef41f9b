#include "case_options.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "radiance/core/error.hpp"
#include "radiance/jobs/progress.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {
namespace {

volatile std::sig_atomic_t interrupted = 0;

}  // namespace

std::optional<double> parse_timeout(const std::string& text) {
  if (text.empty()) return std::nullopt;
  const double seconds = parse_real(text, "--timeout");
  if (seconds <= 0) throw InputError("--timeout must be more than 0 seconds");
  return seconds;
}

void CaseOptions::declare(const Command& command) {
  command.option("--cases", cases, "Cases per kernel (default 200; with --model, its shapes and batches)", 1,
                 most_cases);
  command.option("--budget", budget, "Keep drawing cases for this long, such as 90s, 10m or 2h. The kernels share it");
  command.option("--seed", seed, "Selects another series of cases");
  command.option("--case", lines, "Run this case line instead. Repeat it to run several in order, in one process");
  command.option("--set", assignments,
                 "NAME=VALUE: keep generated cases to this value. Repeat a name to allow several");
  command.option("--model", model,
                 "Use the shapes and pitches of a config.json, a model folder, or " + join(model_names(), ", "));
  command.option("--tp", tensor_parallel, "The model's tensor-parallel size (default 1)", 1);
  command.option("--tokens", tokens, "The length of the model's prefill (default 3296)", 1);
  command.option("--shard", shard, "K/N: run every Nth case, from the Kth. `merge` joins the JSON reports");
  command.option("--workers", workers,
                 "Worker processes (default one per core). 0 runs kernels in this process, for a debugger", 0,
                 most_processes);
  command.option("--timeout", timeout,
                 "Seconds after which a small launch counts as hung (default 2 on the emulator, else 20)");
  command.option("--max-failures,--failure-limit", failure_limit,
                 "Leave a kernel after this many failing cases (default 3)", 1);
  command.flag("--no-shrink", skips_shrinking, "Neither shrink nor diagnose failures");
  command.flag("--no-far-offsets", skips_far_offsets, "For kernels that keep 32-bit offsets on purpose");
}

void CaseOptions::check(const std::vector<Kernel>& kernels) const {
  if (!lines.empty() && (!assignments.empty() || !model.empty() || !shard.empty()))
    throw InputError("a case line settles everything, so --case does not go with --set, --model or --shard");
  std::vector<std::string> ops;
  for (const Kernel& kernel : kernels) ops.push_back(kernel.op);
  check_assignments(ops);
}

KernelRun CaseOptions::run_of(const Kernel& kernel, const JudgeOptions& judge, const std::string& command) const {
  KernelRun run = plan(kernel);
  RunOptions& options = run.options;
  options.judge = judge;
  options.rerun_command = command + (timeout.empty() ? "" : " --timeout " + shell_word(timeout));
  options.isolation = {workers, parse_timeout(timeout), was_interrupted};
  return run;
}

bool was_interrupted() { return interrupted != 0; }

Report run_interruptibly(std::vector<KernelRun> runs, Device& device) {
  for (KernelRun& run : runs) {
    if (run.options.seconds) *run.options.seconds /= static_cast<double>(runs.size());
  }
  // A second Ctrl-C ends the program at once.
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = 1; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(SIGINT, &action, nullptr);
  Report report = run_with_progress(std::move(runs), device, show_state);
  std::signal(SIGINT, SIG_DFL);
  return report;
}

int deliver_run(const ReportOptions& reports, const Report& report) {
  if (!was_interrupted()) return reports.deliver(report);
  fmt::print(stderr, "{}interrupted, so no report file was written\n", to_text(report));
  return 128 + SIGINT;
}

}  // namespace radiance::cli
