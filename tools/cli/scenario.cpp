#include "radiance/check/scenario.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "case_options.hpp"
#include "judge_flags.hpp"
#include "kernel_options.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/destination.hpp"
#include "radiance/reference/catalog.hpp"
#include "text_files.hpp"

namespace radiance::cli {
namespace {

constexpr Index largest_schedule_bytes = 1 << 20;
// A longer schedule might not fit in a file that can be run again.
constexpr Index most_steps = 10'000;

struct ScenarioCommand {
  KernelOptions kernels;
  CaseOptions cases;
  JudgeFlags judge;
  ReportOptions reports;
  std::optional<Index> steps;
  std::string line, save;
  std::vector<std::string> paths;

  bool generates() const { return paths.empty() && line.empty(); }

  void check_usage() const {
    if (!cases.budget.empty()) throw InputError("--budget is for run and same-bits; give scenario --cases");
    const bool chooses = cases.cases || cases.seed || steps || !cases.assignments.empty() || !cases.model.empty();
    if (!generates() && (chooses || !cases.shard.empty()))
      throw InputError(
          "--cases, --seed, --steps, --set, --model and --shard are for generated schedules, not a given one");
    for (const std::string& assignment : cases.assignments) {
      const std::string name = parse_assignment(assignment).first;
      if (contains({"lengths", "extra_rows", "law"}, name)) throw InputError(name + " cannot be set for a schedule");
    }
  }

  ScenarioOptions options_for(const Backend& backend) const {
    cases.check(backend.kernels);
    const ScenarioOptions defaults;
    ScenarioOptions options{.most_steps = steps.value_or(defaults.most_steps)};
    const std::string command = "radiance-diff scenario" + kernels.words(*backend.device) + judge.words();
    for (const Kernel& kernel : backend.kernels) {
      options.run = cases.run_of(kernel, judge.options(), command).options;
      options.narrowing_by_op[kernel.op] = cases.with_preset(find_op(kernel.op));
    }
    options.run.generate = defaults.run.generate;
    if (!cases.cases) options.run.cases = cases.model.empty() ? defaults.run.cases : 3;
    options.run.judge.detail = reports.wants_detail();
    return options;
  }

  static Report run_generated(const Backend& backend, ScenarioOptions options) {
    const std::vector<KernelGroup> groups = kernel_groups(backend.kernels);
    const Index formed = std::ssize(groups);
    if (formed == 0) throw InputError("none of the kernels carries state from call to call");
    std::vector<std::string> unused;
    for (const Kernel& kernel : backend.kernels) {
      const auto has_it = [&](const KernelGroup& group) { return std::ranges::count(group, &kernel) > 0; };
      if (std::ranges::none_of(groups, has_it)) unused.push_back(kernel.name);
    }
    const Shard& shard = options.run.shard;
    const Index total = formed * ceil_div(options.run.cases - shard.index + 1, shard.count);
    options.run.on_result = [done = Index{0}, total](const Result&) mutable { show_progress(++done, total); };
    Report report = run_scenarios(backend.kernels, *backend.device, options);
    show_progress(total, total);
    if (!unused.empty())
      report.notes.push_back("these kernels carry no state, and were not run: " + join(unused, ", "));
    return report;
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
    check_usage();
    const Backend backend = kernels.open(reports);
    const ScenarioOptions options = options_for(backend);
    const Report report = generates() ? run_generated(backend, options) : run_given(backend, options);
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
