#include "case_options.hpp"
#include "judge_flags.hpp"
#include "kernel_options.hpp"
#include "radiance/jobs/save.hpp"

namespace radiance::cli {
namespace {

struct RunCommand {
  KernelOptions kernels;
  CaseOptions cases;
  JudgeFlags judge;
  ReportOptions reports;
  std::string folder;

  int operator()() {
    if (!cases.lines.empty() && kernels.op.empty()) kernels.op = case_op_name(cases.lines.front());
    const Backend backend = kernels.open(reports);
    cases.check(backend.kernels);
    JudgeOptions options = judge.options();
    options.detail = reports.wants_detail();
    std::vector<KernelRun> runs;
    for (const Kernel& kernel : backend.kernels)
      runs.push_back(
          cases.run_of(kernel, options, "radiance-diff run" + kernels.words(*backend.device, kernel) + judge.words()));
    if (!folder.empty()) prepare_failure_folder(folder);
    Report report = run_interruptibly(runs, *backend.device);
    if (!folder.empty() && !was_interrupted()) save_failures(report, runs, folder, *backend.device);
    return deliver_run(reports, report);
  }
};

}  // namespace

void add_run(const Command& root) {
  const Command command = root.subcommand("run", "Generate cases, run kernels on them, judge, and shrink failures");
  const auto run = std::make_shared<RunCommand>();
  run->kernels.declare(command);
  run->cases.declare(command);
  command.option("--save-failures,--save", run->folder, "Write each shrunk failure into this folder as a capture");
  run->judge.declare(command);
  run->reports.declare(command);
  command.action([run] { return (*run)(); });
}

}  // namespace radiance::cli
