#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "radiance/check/run.hpp"
#include "radiance/core/error.hpp"
#include "radiance/device/backend.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/selftest/generated.hpp"
#include "radiance/selftest/score.hpp"
#include "report_options.hpp"

namespace radiance::cli {
namespace {

using selftest::Subject;
using selftest::Subjects;

bool fits_glob(const std::string& pattern, const std::string& name) {
  return pattern.empty() || fnmatch(pattern.c_str(), name.c_str(), FNM_CASEFOLD) == 0;
}

std::string kind_of(const Subject& subject) { return std::string(subject.kind ? name(*subject.kind) : "legal"); }

struct SelftestCommand {
  std::string backend = "emulator";
  std::string op, kernel, kind, line;
  std::optional<Index> cases, seed, rounds, jobs;
  bool lists = false;
  bool is_verbose = false;
  bool skips_tolerance = false;
  ReportOptions reports;

  Subjects selected() const {
    if (backend != "emulator" && backend != "cuda")
      throw InputError(fmt::format("selftest runs on the back ends emulator and cuda, not on '{}'", backend));
    Subjects subjects = backend == "cuda" ? selftest::gpu_subjects() : selftest::emulator_subjects();
    for (const Subject& right : Subjects(subjects)) {
      if (kind == "legal" || kind == "written" || right.kernel.name != right.kernel.op + "/plain" ||
          !fits_glob(op, right.kernel.op))
        continue;
      std::ranges::move(selftest::generated_faults(right.kernel, seed.value_or(0)), std::back_inserter(subjects));
    }
    std::erase_if(subjects, [&](const Subject& subject) {
      const bool is_of_kind =
          fits_glob(kind, kind_of(subject)) ||
          (subject.is_fault() && (kind == "fault" || kind == (subject.is_generated ? "generated" : "written")));
      return !fits_glob(op, subject.kernel.op) || !fits_glob(kernel, subject.kernel.name) || !is_of_kind;
    });
    if (subjects.empty()) throw InputError("no kernel matches; `radiance-diff selftest --list` lists them");
    return subjects;
  }

  int run_one_case(const Subjects& subjects, Device& device) const {
    Report report{device.description()};
    for (const Subject& subject : subjects)
      report.results.push_back(run_case(parse_case(find_op(op), line), subject.kernel, device));
    return reports.deliver(report);
  }

  int operator()() {
    if (!line.empty()) op = find_op(case_op_name(line)).name;
    const Subjects subjects = selected();
    if (lists) {
      for (const Subject& subject : subjects) fmt::print("{:<10}{}\n", kind_of(subject), subject.kernel.name);
      return 0;
    }
    const std::shared_ptr<Device> device = open_backend(backend).device;
    if (!line.empty()) return run_one_case(subjects, *device);
    const selftest::ScoreOptions options{.cases = cases,
                                         .seed = static_cast<std::uint64_t>(seed.value_or(0)),
                                         .rounds = rounds.value_or(1),
                                         .jobs = jobs,
                                         .with_tolerance = !skips_tolerance && backend == "emulator",
                                         .on_progress = show_progress};
    const selftest::Score score = selftest::score(subjects, *device, options);
    return reports.deliver(to_report(score), to_text(score, is_verbose), to_json(score));
  }
};

}  // namespace

void add_selftest(const Command& root) {
  const Command command =
      root.subcommand("selftest", "Run every planted fault and every legal variant; report the score");
  const auto selftest = std::make_shared<SelftestCommand>();
  command.option("--op", selftest->op, "Only kernels of this op; a glob will do");
  command.option("--kernel", selftest->kernel, "Only kernels whose name matches this glob");
  command.option("--kind", selftest->kind,
                 "Only one kind of fault, such as RACE; fault, written or generated for many; legal for the variants");
  command.option("--backend", selftest->backend, "emulator (the default), or cuda for the faults that need a GPU");
  command.flag("--list", selftest->lists, "List the kernels, and run nothing");
  command.flag("--verbose", selftest->is_verbose, "Say what became of every kernel");
  command.option("--cases", selftest->cases, "Cases per run (default 200)", 1, most_cases);
  command.option("--seed", selftest->seed, "Selects another series of cases");
  command.option("--rounds", selftest->rounds, "Run each kernel this often, every time with another seed", 1, 10'000);
  command.option("--case", selftest->line, "Run this one case line, and report as `run` does");
  command.option("--jobs", selftest->jobs, "Worker processes (default: one per core)", 1, most_processes);
  command.flag("--no-tolerance", selftest->skips_tolerance, "Leave out the comparison with a fixed tolerance");
  selftest->reports.declare(command);
  command.action([selftest] { return (*selftest)(); });
}

}  // namespace radiance::cli
