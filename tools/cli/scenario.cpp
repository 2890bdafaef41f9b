#include "radiance/check/scenario.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "judge_flags.hpp"
#include "kernel_options.hpp"
#include "radiance/core/error.hpp"
#include "radiance/reference/catalog.hpp"
#include "report_options.hpp"
#include "text_files.hpp"

namespace radiance::cli {
namespace {

constexpr Index largest_schedule_bytes = 1 << 20;

struct ScenarioCommand {
  KernelOptions kernels;
  JudgeFlags judge;
  ReportOptions reports;
  std::optional<Index> cases, seed, steps;
  std::string line, save;
  std::vector<std::string> paths, assignments;

  bool generates() const { return paths.empty() && line.empty(); }

  void check_usage() const {
    if (!generates() && (cases || seed || steps || !assignments.empty()))
      throw InputError("--cases, --seed, --steps and --set are for generated schedules, not for a given one");
    std::error_code absent;
    for (const std::string& path : paths) {
      if (std::filesystem::equivalent(path, save, absent))
        throw InputError(fmt::format("--save would overwrite the schedule {}; name another file", path));
    }
  }

  // Each op takes the settings that it has, but some op must have each.
  Narrowing narrowing(const std::vector<Lineup>& formed) const {
    Narrowing asked;
    for (const std::string& assignment : assignments) {
      const auto [name, value] = parse_assignment(assignment);
      if (name == "lengths" || name == "extra_rows")
        throw InputError(name + " comes from the steps, and cannot be set");
      bool is_known = name == "layout";
      for (const Lineup& lineup : formed) {
        for (const Kernel* kernel : lineup) is_known |= simplest_case(find_op(kernel->op)).settings.contains(name);
      }
      if (!is_known) throw InputError(fmt::format("none of the kernels' ops has a setting '{}'", name));
      asked[name].push_back(value);
    }
    return asked;
  }

  Report run_generated(const Backend& backend, ScenarioOptions options) const {
    const std::vector<Lineup> formed = lineups(backend.kernels);
    if (formed.empty()) throw InputError("none of the kernels carries state from call to call");
    options.run.cases = cases.value_or(options.run.cases);
    options.run.seed = static_cast<std::uint64_t>(seed.value_or(0));
    options.run.generate.narrowing = narrowing(formed);
    options.most_steps = steps.value_or(options.most_steps);
    return run_scenarios(backend.kernels, *backend.device, options);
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
    const Backend backend = kernels.open();
    ScenarioOptions options;
    options.run.judge = judge.options();
    options.run.judge.detail = reports.wants_detail();
    options.run.rerun_command = "radiance-diff scenario" + kernels.words(*backend.device) + judge.words();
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
  command.option("--cases", scenario->cases, "Schedules per line-up of kernels (default 20)", 1);
  command.option("--steps", scenario->steps, "The most steps in a schedule (default 24)", 2);
  command.option("--seed", scenario->seed, "Selects another series of schedules");
  command.option("--case", scenario->line, "Run this one schedule, with semicolons between its lines");
  command.option("--set", scenario->assignments,
                 "NAME=VALUE: keep the kernels' settings to this value. Repeat a name to allow several");
  command.option("--save", scenario->save, "Write the shortest failing schedule to this file");
  scenario->judge.declare(command);
  scenario->reports.declare(command);
  command.action([scenario] { return (*scenario)(); });
}

}  // namespace radiance::cli
