#include "radiance/jobs/scenario.hpp"

#include "case_options.hpp"
#include "judge_flags.hpp"
#include "kernel_options.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/destination.hpp"
#include "text_files.hpp"

namespace radiance::cli {
namespace {

constexpr Index largest_schedule_bytes = 1 << 20;

struct ScenarioCommand {
  KernelOptions kernels;
  CaseOptions cases;
  JudgeFlags judge;
  ReportOptions reports;
  std::optional<Index> steps;
  std::string line, save;
  std::vector<std::string> paths;

  bool generates() const { return paths.empty() && line.empty(); }

  ScenarioOptions options_for(const Backend& backend) const {
    ScenarioOptions options = plan_scenarios(cases, steps, backend.kernels, !generates());
    const std::string command = "radiance-diff scenario" + kernels.words(*backend.device) + judge.words();
    const RunOptions asked = cases.run_of(backend.kernels.front(), judge.options(), command).options;
    options.run.judge = asked.judge;
    options.run.judge.detail = reports.wants_detail();
    options.run.rerun_command = asked.rerun_command;
    options.run.isolation = asked.isolation;
    return options;
  }

  Report run_given(const Backend& backend, const ScenarioOptions& options) const {
    Report report{backend.device->description()};
    const auto run = [&](const std::string& text) {
      report.results.push_back(run_schedule(parse_schedule(text), backend.kernels, *backend.device, options));
    };
    if (!line.empty()) run(line);
    for (const std::string& path : paths) {
      try {
        run(read_text(path, largest_schedule_bytes));
      } catch (const InputError& error) {
        report.results.push_back(
            {.subject = path, .recorded = true, .verdict = {.status = Status::unreadable, .notes = {error.what()}}});
      }
    }
    return report;
  }

  void save_shortest(const Report& report) const {
    std::optional<Schedule> shortest;
    for (const Result& result : report.results) {
      if (!result.shrunk) continue;
      const Schedule failing = parse_schedule(result.shrunk->line);
      if (!shortest || failing.steps.size() < shortest->steps.size()) shortest = failing;
    }
    if (shortest) write_text(save, shortest->text("\n") + "\n");
  }

  int operator()() const {
    const Backend backend = kernels.open(reports);
    const ScenarioOptions options = options_for(backend);
    const Report report =
        generates() ? run_line_ups(backend.kernels, *backend.device, options, show_state) : run_given(backend, options);
    const int exit_code = reports.deliver(report);
    if (!save.empty()) save_shortest(report);
    return exit_code;
  }
};

}  // namespace

void add_scenario(const Command& root) {
  const Command command = root.subcommand("scenario", "Run stateful kernels through multi-step serving schedules");
  const auto scenario = std::make_shared<ScenarioCommand>();
  command.option("schedules", scenario->paths, "Run these schedule files instead of generated schedules");
  scenario->kernels.declare(command);
  CaseOptions& cases = scenario->cases;
  command.option("--case", scenario->line, "Run this one schedule, with semicolons between its lines");
  command.option("--cases", cases.cases, "Schedules per line-up of kernels (default 20; 3 with --model)", 1,
                 most_cases);
  command.option("--steps", scenario->steps, "The most steps in a schedule (default 24)", 2, most_steps);
  command.option("--seed", cases.seed, "Selects another series of schedules");
  command.option("--set", cases.assignments, "NAME=VALUE: keep the kernels' settings to this value");
  command.option("--model", cases.model, "Use this model's shapes and pitches, as `run` does");
  command.option("--tp", cases.tensor_parallel, "The model's tensor-parallel size (default 1)", 1);
  command.option("--shard", cases.shard, "K/N: run every Nth schedule, from the Kth");
  command.option("--workers", cases.workers,
                 "Schedules at once (default one per core). 0 runs kernels in this process, for a debugger", 0,
                 most_processes);
  command.option("--timeout", cases.timeout, "Seconds after which a small launch counts as hung");
  command.option("--save", scenario->save, "Write the shortest failing schedule to this file");
  scenario->judge.declare(command);
  scenario->reports.declare(command);
  command.action([scenario] { return (*scenario)(); });
}

}  // namespace radiance::cli
