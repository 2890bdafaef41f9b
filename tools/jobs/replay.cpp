#include "radiance/jobs/replay.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "radiance/check/recorded.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {
namespace {

Verdict replay_call(const Kernel& kernel, const Call& call, Device& device, JudgeOptions options) {
  const Settings& meta = call.capture().meta;
  const bool takes_recipe = options.recipe.empty() && kernel.recipe.empty() && meta.contains("fixture.recipe");
  if (takes_recipe) options.recipe = meta.at("fixture.recipe");
  if (!options.max_ulp && meta.contains("fixture.max_ulp"))
    options.max_ulp = parse_integer(meta.at("fixture.max_ulp"), "fixture.max_ulp");
  if (meta.contains("fixture.accept"))
    std::ranges::move(split(meta.at("fixture.accept"), "\n"), std::back_inserter(options.accept));
  const Trial trial = run_trial(make_fixture(call), kernel, device, options);
  const bool did_damage = std::ranges::any_of(trial.verdict.findings, [](const Finding& finding) {
    return finding.kind == "guard" || finding.kind == "input";
  });
  if (!takes_recipe || !trial.verdict.is_wrong() || !trial.call || did_damage) return trial.verdict;
  // The recorded kernel may have truncated, but one that rounds is no less right.
  options.recipe = "plain";
  options.profile = device.profile();
  const Verdict plain = judge(*trial.call, options);
  return plain.status == Status::pass ? plain : trial.verdict;
}

Verdict replay_file(const Kernel& kernel, const std::string& path, Device& device, const JudgeOptions& options) {
  const Capture capture = read_capture(path);
  const Call call = recorded_call(capture);
  Verdict verdict = replay_call(kernel, call, device, options);
  note_defaults(capture, call, verdict);
  return verdict;
}

// One worker serves every file, because a GPU context is slow to make. A request is "KERNEL=PATH".
class Replay {
 public:
  Replay(const std::vector<Kernel>& kernels, Device& device, const ReplayOptions& options, Isolation isolation)
      : kernels_(kernels),
        options_(options),
        workers_(
            device,
            [&](const std::string& request) {
              const auto [number, path] = parse_assignment(request);
              return replay_file(kernels.at(parse_integer(number, "the kernel's number")), path, device, options.judge);
            },
            std::move(isolation)) {}

  // Returns whether some kernel is for the file's op.
  bool add(Result& recorded, std::vector<Result>& results) {
    const Capture capture = read_capture(recorded.subject);
    const bool has_kernel = std::ranges::count(kernels_, capture.op, &Kernel::op) > 0;
    recorded.op = has_kernel || capture.graph || !options_.lists_other_ops ? capture.op : find_op(capture.op).name;
    recorded.meta = capture.meta;
    for (Index number = 0; number < std::ssize(kernels_); ++number) {
      if (kernels_[number].op != recorded.op) continue;
      Result result = recorded;
      result.kernel = kernels_[number].name;
      result.verdict = workers_.run(fmt::format("{}={}", number, recorded.subject));
      if (result.verdict.is_wrong() && ++failures_[number] <= most_reruns) add_rerun(number, result);
      results.push_back(std::move(result));
    }
    return has_kernel;
  }

 private:
  void add_rerun(Index number, Result& result) {
    const std::string own = fmt::format("{}=", number);
    std::vector<std::string> earlier = workers_.earlier_requests();
    std::erase_if(earlier, [&](const std::string& request) { return !request.starts_with(own); });
    const std::vector<std::string> alone{own + result.subject};
    Rerun rerun = find_rerun(workers_, alone.front(), earlier, &Verdict::is_wrong)
                      .value_or(Rerun{alone, false, "it was not confirmed, since there was no fresh process for it"});
    for (std::string& request : rerun.requests) request.erase(0, own.size());
    if (!rerun.note.empty()) result.verdict.notes.push_back(rerun.note);
    if (options_.rerun) {
      result.rerun = options_.rerun(kernels_[number], rerun.requests);
    } else if (rerun.requests.size() > 1) {
      result.verdict.notes.push_back("to see it again, replay " + join(rerun.requests, ", "));
    }
  }

  const std::vector<Kernel>& kernels_;
  const ReplayOptions& options_;
  Workers workers_;
  std::map<Index, Index> failures_;
};

// Leaves the results of the kernels that took the file, or else one that says why none did.
void require_a_kernel(const Result& recorded, std::vector<Result>& results) {
  Result untaken = recorded;
  untaken.verdict = {.status = Status::inconclusive, .notes = {"no kernel took this file"}};
  std::vector<std::string>& notes = untaken.verdict.notes;
  std::erase_if(results, [&](const Result& result) {
    if (result.verdict.status != Status::declined) return false;
    notes.push_back((result.kernel.empty() ? "" : result.kernel + " declined: ") + join(result.verdict.notes, "; "));
    return true;
  });
  if (results.empty()) results.push_back(std::move(untaken));
}

}  // namespace

Report replay_captures(const std::vector<Kernel>& kernels, const std::vector<std::string>& paths, Device& device,
                       const ReplayOptions& options) {
  Report report;
  Index others = 0;
  const CaptureListing listing = list_captures(paths);
  listing.tell(report);
  Tally tally("files", std::ssize(listing.files), options.show_progress);
  Replay replay(kernels, device, options, tally.ticking(options.isolation));
  for (const std::filesystem::path& path : listing.files) {
    Result recorded{.subject = path.string(), .recorded = true};
    std::vector<Result> results;
    try {
      if (!replay.add(recorded, results)) {
        recorded.verdict = {.status = Status::declined, .notes = {"no selected kernel is for " + recorded.op}};
        if (options.lists_other_ops) results.push_back(recorded);
        others += options.lists_other_ops ? 0 : 1;
      }
      if (options.needs_every_file) require_a_kernel(recorded, results);
    } catch (const InputError& error) {
      recorded.verdict = {.status = Status::unreadable, .notes = {error.what()}};
      results.push_back(recorded);
    }
    tally.add(std::ranges::any_of(results, &Verdict::is_wrong, &Result::verdict));
    std::ranges::move(results, std::back_inserter(report.results));
  }
  if (others > 0) report.notes.push_back(fmt::format("captures of other ops were not replayed: {}", others));
  std::vector<std::string> idle;
  for (const Kernel& kernel : kernels) {
    if (options.needs_every_file && std::ranges::count(report.results, kernel.name, &Result::kernel) == 0)
      idle.push_back(kernel.name);
  }
  if (!idle.empty()) report.notes.push_back("these kernels took no file: " + join(idle, ", "));
  if (report.results.empty() && kernels.size() == 1) {
    const Verdict unused{.status = Status::declined, .notes = {"there is no capture of " + kernels.front().op}};
    report.results.push_back({kernels.front().op, kernels.front().name, join(paths, " "), true, unused});
  }
  report.device = device.description();
  return report;
}

}  // namespace radiance
