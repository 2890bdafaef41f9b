#include "radiance/jobs/replay.hpp"

#include <fmt/core.h>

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
  Replay(const std::vector<Kernel>& kernels, Device& device, const ReplayOptions& options)
      : kernels_(kernels),
        options_(options),
        workers_(
            device,
            [&](const std::string& request) {
              const auto [number, path] = parse_assignment(request);
              return replay_file(kernels.at(parse_integer(number, "the kernel's number")), path, device, options.judge);
            },
            options.isolation) {}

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

}  // namespace

Report replay_captures(const std::vector<Kernel>& kernels, const std::vector<std::string>& paths, Device& device,
                       const ReplayOptions& options) {
  Replay replay(kernels, device, options);
  Report report;
  Index others = 0;
  const CaptureListing listing = list_captures(paths);
  listing.tell(report);
  for (const std::filesystem::path& path : listing.files) {
    Result recorded{.subject = path.string(), .recorded = true};
    try {
      if (replay.add(recorded, report.results)) continue;
      recorded.verdict = {.status = Status::declined, .notes = {"no selected kernel is for " + recorded.op}};
      if (!options.lists_other_ops) {
        ++others;
        continue;
      }
    } catch (const InputError& error) {
      recorded.verdict = {.status = Status::unreadable, .notes = {error.what()}};
    }
    report.results.push_back(std::move(recorded));
  }
  if (others > 0) report.notes.push_back(fmt::format("captures of other ops were not replayed: {}", others));
  if (report.results.empty() && kernels.size() == 1) {
    const Verdict unused{.status = Status::declined, .notes = {"there is no capture of " + kernels.front().op}};
    report.results.push_back({kernels.front().op, kernels.front().name, join(paths, " "), true, unused});
  }
  report.device = device.description();
  return report;
}

}  // namespace radiance
