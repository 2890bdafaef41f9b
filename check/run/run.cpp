#include "radiance/check/run.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <set>

#include "diagnose.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/coverage.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {
namespace {

// A hang costs a timeout and a GPU fault a new context, so their shrinking is bounded.
constexpr Index most_hangs_while_shrinking = 12;
constexpr double time_scale_while_shrinking_a_hang = 0.1;
constexpr std::chrono::seconds longest_shrinking_of_a_crash{20};

std::string kind_of(const Verdict& verdict, const Finding& finding) {
  return is_hang(verdict) ? "hang" : finding.kind + " " + finding.operand;
}

bool fails_as(const Verdict& verdict, const std::string& kind) {
  return std::ranges::any_of(verdict.findings,
                             [&](const Finding& finding) { return kind_of(verdict, finding) == kind; });
}

// A request is the run's number, whether a failure is to be explained, and the case line.
std::string request_for(Index run, bool explains, const Case& generated) {
  return fmt::format("{}\n{:d}\n{}", run, explains, generated.text());
}

Verdict serve(const std::vector<KernelRun>& runs, Device& device, const std::string& request) {
  const std::vector<std::string> parts = split(request, "\n");
  const KernelRun& run = runs[parse_integer(parts[0], "the run")];
  JudgeOptions options = run.options.judge;
  if (parts[1] == "0") options.explain = options.detail = false;
  const Fixture fixture = make_fixture(parse_case(find_op(run.kernel.op), case_line_of(request)));
  return run.twin ? try_same_bits(fixture, run.kernel, *run.twin, device, options)
                  : try_kernel(fixture, run.kernel, device, options);
}

// The cases of one kernel, or of one pair.
class Campaign {
 public:
  Campaign(const KernelRun& run, Index number, Device& device, Workers& workers)
      : run_(run),
        options_(run.options),
        op_(find_op(run.kernel.op)),
        number_(number),
        device_(device),
        workers_(workers),
        name_(run.twin ? run.kernel.name + " against " + run.twin->name : run.kernel.name) {
    if (run.twin && run.twin->op != op_.name)
      throw InputError(fmt::format("{} is a kernel of {}, but {} is one of {}", run.kernel.name, op_.name,
                                   run.twin->name, run.twin->op));
    serves_ = intersect(op_, run.kernel.serves, run.twin ? run.twin->serves : Narrowing());
    for (const std::string& law : run.kernel.laws) {
      if (!contains(law::all(), law))
        throw InputError(
            fmt::format("{} claims the law '{}'; the laws are {}", run.kernel.name, law, join(law::all(), ", ")));
    }
  }

  // Workers run ahead, but results are taken in order, so that it makes no difference which comes first.
  void run(Report& report) {
    const GenerateOptions generate = run_.only ? GenerateOptions() : generate_options();
    const Index end = run_.only ? 1 : options_.cases;
    std::deque<std::pair<Case, Workers::Ticket>> ahead;
    Index next = run_.only ? 0 : options_.shard.index - 1;
    for (Index failures = 0; failures < options_.failure_limit && !workers_.has_lost_device(); ahead.pop_front()) {
      for (; next < end && std::ssize(ahead) < 48 * workers_.width(); next += options_.shard.count) {
        const Case generated = run_.only ? *run_.only : generate_case(op_, options_.seed, next, generate);
        ahead.emplace_back(generated, workers_.submit(request_for(number_, true, generated)));
      }
      if (ahead.empty()) break;
      const auto& [generated, ticket] = ahead.front();
      Verdict verdict = workers_.wait(ticket);
      Result& result =
          report.results.emplace_back(Result{op_.name, name_, generated.text(), false, std::move(verdict)});
      if (!run_.only) count_features(generated, result.verdict, report.coverage[name_]);
      if (result.verdict.is_wrong()) {
        ++failures;
        explain(generated, result);
      }
      if (options_.on_result) options_.on_result(result);
    }
    for (const auto& [generated, ticket] : ahead) workers_.cancel(ticket);
  }

 private:
  bool is_emulated() const { return device_.backend() == "emulator"; }
  // A device that workers can open must not be opened here first.
  bool has_pages() const { return device_.most_workers() > 0 || device_.page_bytes() > 0; }

  GenerateOptions generate_options() const {
    GenerateOptions generate = options_.generate;
    generate.narrowing = intersect(op_, generate.narrowing, serves_);
    const auto unless_set = [&](const char* name, const std::vector<std::string>& values) {
      generate.narrowing.emplace(name, values);
    };
    generate.reaches_far &= has_pages();
    if (!has_pages()) unless_set("fence", {"none"});
    if (!is_emulated()) {
      unless_set("wave", {"32"});
      unless_set("thread_order", {"forward"});
    }
    if (run_.twin) {
      unless_set("launch", {"eager"});
      unless_set("repeats", {"1"});
      return generate;
    }
    // A race on a GPU shows only now and then, and a launch there is cheap.
    if (device_.backend() == "cuda" || device_.backend() == "hip")
      generate.repeats.insert(generate.repeats.end(), {2, 6});
    generate.laws = run_.kernel.laws;
    // That law is tested wherever a case has launch=graph.
    std::erase(generate.laws, law::graph);
    return generate;
  }

  void count_features(const Case& generated, const Verdict& verdict, std::map<std::string, Index>& counts) const {
    std::map<std::string, bool> features = features_of(generated);
    features["launch=graph"] &= !contains(verdict.marks, mark::not_capturable);
    if (!run_.twin) {
      for (const std::string& law : run_.kernel.laws)
        features["law=" + law] = law == law::graph && features["launch=graph"];
      const std::string& law = generated.settings.at("law");
      if (law != "none")
        features["law=" + law] =
            !contains(verdict.marks, law == law::graph ? mark::not_capturable : mark::law_not_tested);
    }
    for (const auto& [feature, has] : features) {
      const bool is_emulator_only = feature.starts_with("wave=") || feature.starts_with("thread_order=");
      const bool is_about_launches = feature.starts_with("launch=") || feature == "reruns";
      if ((is_emulator_only && !is_emulated()) || (is_about_launches && run_.twin)) continue;
      counts[feature] += has && verdict.status == Status::pass ? 1 : 0;
    }
  }

  void explain(const Case& failing, Result& result) {
    const auto set_rerun = [&](const std::string& line) {
      if (!options_.rerun_command.empty())
        result.rerun = fmt::format("{} --case {}", options_.rerun_command, shell_word(line));
    };
    set_rerun(result.subject);
    if (workers_.has_lost_device())
      return result.verdict.notes.push_back("this left the device unusable in this process, so the run ends here");
    const std::string kind = kind_of(result.verdict, result.verdict.findings.front());
    if (!options_.shrink || !kinds_shrunk_.insert(kind).second) return;
    shrink_and_diagnose(failing, kind, result);
    set_rerun(result.shrunk->line);
  }

  void shrink_and_diagnose(const Case& failing, const std::string& kind, Result& result) {
    const auto deadline = std::chrono::steady_clock::now() + longest_shrinking_of_a_crash;
    Index hangs = 0;
    std::map<Settings, Verdict> tried{{failing.settings, result.verdict}};
    const Verdict unknown{.status = Status::inconclusive};
    const auto verdict_on = [&](const Case& candidate) -> const Verdict& {
      if (const auto known = tried.find(candidate.settings); known != tried.end()) return known->second;
      const bool is_late = result.verdict.status == Status::crashed && std::chrono::steady_clock::now() > deadline;
      if (is_late || hangs >= most_hangs_while_shrinking || workers_.has_lost_device()) return unknown;
      Verdict verdict =
          workers_.run(request_for(number_, false, candidate), kind == "hang" ? time_scale_while_shrinking_a_hang : 1);
      hangs += is_hang(verdict) ? 1 : 0;
      return tried[candidate.settings] = std::move(verdict);
    };
    Case smallest =
        shrink(failing, [&](const Case& candidate) { return fails_as(verdict_on(candidate), kind); }, serves_);
    Verdict verdict = tried.at(smallest.settings);
    if (!workers_.has_lost_device() && (kind != "hang" || smallest.settings != failing.settings)) {
      Verdict again = workers_.run(request_for(number_, true, smallest));
      if (again.is_wrong()) {
        verdict = std::move(again);
      } else if (kind == "hang") {
        // It was only too slow for the shortened timeout.
        smallest = failing;
        verdict = result.verdict;
      } else {
        result.shrunk = Shrunk{smallest.text(), verdict};
        return result.verdict.notes.push_back(
            "it does not fail on every run, which points to a race. Raise `repeats` in the case line");
      }
    }
    result.shrunk = Shrunk{smallest.text(), std::move(verdict)};
    const auto passes = [&](const Case& changed) {
      const Verdict& outcome = verdict_on(changed);
      return outcome.status == Status::pass && !contains(outcome.marks, mark::law_not_tested);
    };
    std::ranges::move(
        diagnose(failing, result.verdict.findings.front(), smallest, result.shrunk->verdict, serves_, passes),
        std::back_inserter(result.verdict.notes));
  }

  const KernelRun& run_;
  const RunOptions& options_;
  const Op& op_;
  Index number_;
  Device& device_;
  Workers& workers_;
  std::string name_;
  Narrowing serves_;
  std::set<std::string> kinds_shrunk_;
};

// Everything that decides which cases run and how they are judged, apart from the shard.
std::string identity_of(const std::vector<KernelRun>& runs, const Device& device) {
  Random digest(0);
  for (const KernelRun& run : runs) {
    const RunOptions& options = run.options;
    digest =
        digest.fork(fmt::format("{} {} {} {} {} {} {} {}", run.kernel.name, run.twin ? run.twin->name : "",
                                run.only ? run.only->text() : "", options.cases, options.seed, options.generate.budget,
                                options.judge.recipe, options.judge.max_ulp.value_or(-1)));
    for (const auto& [name, values] : options.generate.narrowing) digest = digest.fork(name + "=" + join(values, " "));
  }
  return fmt::format("{} cases of {} kernels on {}, seed {}, settings {:016x}", runs.front().options.cases, runs.size(),
                     device.backend(), runs.front().options.seed, digest.bits());
}

}  // namespace

std::string case_line_of(const std::string& request) { return request.substr(request.rfind('\n') + 1); }

Narrowing intersect(const Op& op, const Narrowing& left, const Narrowing& right) {
  Narrowing both;
  for (const Narrowing* narrowing : {&left, &right}) {
    for (auto [name, values] : *narrowing) {
      if (name != "layout")
        std::ranges::transform(values, values.begin(),
                               [&, &key = name](const std::string& value) { return checked_value(op, key, value); });
      const auto [kept, is_new] = both.emplace(name, values);
      if (is_new) continue;
      const std::string earlier = join(kept->second, ", ");
      std::erase_if(kept->second, [&allowed = values](const std::string& value) { return !contains(allowed, value); });
      if (kept->second.empty())
        throw InputError(fmt::format("{} cannot be both one of {} and one of {}", name, earlier, join(values, ", ")));
    }
  }
  return both;
}

Report run_kernels(const std::vector<KernelRun>& runs, Device& device) {
  Report report{.device = device.description()};
  if (runs.empty()) return report;
  report.shard = runs.front().options.shard;
  if (report.shard.run.empty()) report.shard.run = identity_of(runs, device);
  Workers workers(
      device, [&](const std::string& request) { return serve(runs, device, request); }, runs.front().options.isolation);
  try {
    for (Index number = 0; number < std::ssize(runs); ++number)
      Campaign(runs[number], number, device, workers).run(report);
  } catch (const Interrupted&) {
    // What is left is no shard of any run.
    report.shard.run.clear();
  }
  return report;
}

Result run_case(const Case& generated, const Kernel& kernel, Device& device, const RunOptions& options) {
  Report report = run_kernels({{.kernel = kernel, .options = options, .only = generated}}, device);
  if (report.results.empty()) throw Interrupted();
  return std::move(report.results.front());
}

Report run_kernel(const Kernel& kernel, Device& device, const RunOptions& options) {
  return run_kernels({{kernel, options}}, device);
}

Report run_same_bits(const Kernel& left, const Kernel& right, Device& device, const RunOptions& options) {
  return run_kernels({{left, options, right}}, device);
}

}  // namespace radiance
