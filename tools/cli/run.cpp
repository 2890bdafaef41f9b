#include <fmt/core.h>

#include <algorithm>

#include "case_options.hpp"
#include "judge_flags.hpp"
#include "kernel_options.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance::cli {
namespace {

// The kernel runs once more, in a worker. After a crash there are no outputs, so the file holds poison in their place.
void save_failure(const KernelRun& run, const Op& op, const Shrunk& failure, const std::filesystem::path& path,
                  Device& device) {
  const Fixture fixture = make_fixture(parse_case(op, failure.line));
  const auto write = [&](Capture capture) {
    capture.meta = {{"case", failure.line}, {"kernel", run.kernel.name}, {"device", device.description()}};
    write_capture(capture, path);
  };
  const auto run_and_write = [&] {
    const Trial trial = run_trial(fixture, run.kernel, device, run.options.judge);
    if (trial.call) write(trial.call->capture());
    return trial.verdict;
  };
  if (failure.verdict.status != Status::crashed) isolate(device, run_and_write, run.options.isolation);
  if (!std::filesystem::exists(path)) write(fixture.call.capture());
}

std::filesystem::path unused_path(const std::filesystem::path& folder, std::string name) {
  std::ranges::replace_if(name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  for (Index number = 1;; ++number) {
    std::filesystem::path path = folder / fmt::format("{}-{}.h5", name, number);
    if (!std::filesystem::exists(path)) return path;
  }
}

void save_failures(Report& report, const std::vector<KernelRun>& runs, const std::string& folder, Device& device) {
  for (Result& result : report.results) {
    const auto run = std::ranges::find_if(runs, [&](const KernelRun& candidate) {
      return candidate.kernel.name == result.kernel && candidate.kernel.op == result.op;
    });
    if (!result.verdict.is_wrong() || (run->options.shrink && !result.shrunk)) continue;
    const std::filesystem::path path = unused_path(folder, result.kernel);
    try {
      save_failure(*run, find_op(result.op), result.shrunk.value_or(Shrunk{result.subject, result.verdict}), path,
                   device);
      result.verdict.notes.push_back("saved as " + path.string());
    } catch (const std::exception& error) {
      result.verdict.notes.push_back(fmt::format("cannot save {}: {}", path.string(), error.what()));
    }
  }
}

struct RunCommand {
  KernelOptions kernels;
  CaseOptions cases;
  JudgeFlags judge;
  ReportOptions reports;
  std::string folder;

  int operator()() {
    if (!cases.line.empty() && kernels.op.empty()) kernels.op = case_op_name(cases.line);
    const Backend backend = kernels.open(reports);
    cases.check(backend.kernels);
    JudgeOptions options = judge.options();
    options.detail = reports.wants_detail();
    std::vector<KernelRun> runs;
    for (const Kernel& kernel : backend.kernels)
      runs.push_back(
          cases.run_of(kernel, options, "radiance-diff run" + kernels.words(*backend.device, kernel) + judge.words()));
    if (!folder.empty()) std::filesystem::create_directories(folder);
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
  command.option("--save-failures", run->folder, "Write each shrunk failure into this folder as a capture");
  run->judge.declare(command);
  run->reports.declare(command);
  command.action([run] { return (*run)(); });
}

}  // namespace radiance::cli
