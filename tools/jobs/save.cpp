#include "radiance/jobs/save.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "radiance/core/error.hpp"
#include "radiance/golden/destination.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {
namespace {

namespace fs = std::filesystem;

bool is_taken(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

std::string save_failure(const KernelRun& run, const Kernel& kernel, const Result& result, const fs::path& folder,
                         Device& device) {
  const Op& op = find_op(result.op);
  std::vector<Case> cases;
  if (result.meta.contains(earlier_cases)) {
    for (const std::string& line : split(result.meta.at(earlier_cases), "\n")) cases.push_back(parse_case(op, line));
  }
  cases.push_back(parse_case(op, result.shrunk ? result.shrunk->line : result.subject));
  // There would be no outputs to show for the wait.
  const bool would_crash = (result.shrunk ? result.shrunk->verdict : result.verdict).status == Status::crashed;
  Kernel runnable = kernel;
  if (would_crash) runnable.launch = [](const Launch&) { throw DeviceError("it was not run again"); };
  std::string name = kernel.name;
  std::ranges::replace_if(name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  fs::create_directories(folder);
  for (Index number = 1;; ++number) {
    const fs::path path = folder / fmt::format("{}-{}.h5", name, number);
    if (is_taken(path)) continue;
    try {
      const Verdict verdict = record_case(runnable, cases, path, {{"kernel", kernel.name}}, device, run.options);
      return fmt::format("saved as {}{}", path.string(),
                         verdict.is_wrong() || run.twin ? "" : ", but from a launch that did not fail");
    } catch (const InputError&) {
      // Another run may have taken the name meanwhile.
      if (!is_taken(path)) throw;
    }
  }
}

}  // namespace

Verdict record_case(const Kernel& kernel, const std::vector<Case>& cases, const fs::path& path, Settings meta,
                    Device& device, const RunOptions& options) {
  check_capture_destination(path);
  const Fixture fixture = make_fixture(cases.back());
  const auto write = [&](Capture capture) {
    meta.insert({{"source", kernel.name}, {"device", device.description()}, {"case", cases.back().text()}});
    capture.meta = meta;
    write_capture(capture, path);
  };
  const auto run_and_write = [&] {
    for (const Case& earlier : std::span(cases).first(cases.size() - 1))
      try_kernel(make_fixture(earlier), kernel, device, options.judge);
    const Trial trial = run_trial(fixture, kernel, device, options.judge);
    if (trial.call) write(trial.call->capture());
    return trial.verdict;
  };
  Verdict verdict = isolate(device, run_and_write, options.isolation);
  if (verdict.status == Status::declined) throw Decline(verdict.notes.front());
  if (verdict.status == Status::crashed) write(fixture.call.capture());
  return verdict;
}

void prepare_failure_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw InputError(fmt::format("cannot save failures in {}: {}", folder.string(), error.message()));
  check_capture_destination(folder / fmt::format(".trial-{}.h5", getpid()));
}

void save_failures(Report& report, const std::vector<KernelRun>& runs, const fs::path& folder, Device& device) {
  for (Result& result : report.results) {
    const auto run = std::ranges::find_if(runs, [&](const KernelRun& candidate) {
      return candidate.name() == result.kernel && candidate.kernel.op == result.op;
    });
    if (!result.verdict.is_wrong() || (run->options.shrink && !result.shrunk)) continue;
    std::vector<std::string>& notes = result.verdict.notes;
    try {
      notes.push_back(save_failure(*run, run->kernel, result, folder, device));
      if (run->twin) notes.push_back(run->twin->name + ": " + save_failure(*run, *run->twin, result, folder, device));
    } catch (const std::exception& error) {
      notes.push_back(fmt::format("it could not be saved: {}", error.what()));
    }
  }
}

}  // namespace radiance
