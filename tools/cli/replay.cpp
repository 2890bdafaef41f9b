#include <fmt/core.h>

#include "judge_flags.hpp"
#include "kernel_options.hpp"
#include "radiance/check/execute.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/reference/catalog.hpp"
#include "report_options.hpp"

namespace radiance::cli {
namespace {

struct ReplayCommand {
  std::vector<std::string> paths;
  KernelOptions kernels;
  JudgeFlags flags;
  ReportOptions reports;

  void replay(const Backend& backend, Result recorded, std::vector<Result>& results) const {
    Capture capture = read_capture(recorded.subject);
    recorded.op = capture.op;
    recorded.meta = capture.meta;
    const Fixture fixture = make_fixture(Call(find_op(recorded.op), std::move(capture)));
    JudgeOptions options = flags.options();
    options.detail = reports.wants_detail();
    const std::size_t before = results.size();
    for (const Kernel& kernel : backend.kernels) {
      if (kernel.op != recorded.op) continue;
      Result result = recorded;
      result.kernel = kernel.name;
      result.verdict = try_kernel(fixture, kernel, *backend.device, options);
      if (result.verdict.is_wrong()) {
        result.rerun = fmt::format("radiance-diff replay {}{}{}", shell_word(recorded.subject),
                                   kernels.words(*backend.device, kernel), flags.words());
      }
      results.push_back(std::move(result));
    }
    if (results.size() > before) return;
    recorded.verdict = {.status = Status::declined, .notes = {"no selected kernel is for " + recorded.op}};
    results.push_back(std::move(recorded));
  }

  int operator()() const {
    const Backend backend = kernels.open();
    Report report{backend.device->description()};
    for (const std::filesystem::path& path : find_captures(paths)) {
      Result recorded{.subject = path.string(), .recorded = true};
      try {
        replay(backend, recorded, report.results);
      } catch (const InputError& error) {
        recorded.verdict = {.status = Status::unreadable, .notes = {error.what()}};
        report.results.push_back(std::move(recorded));
      }
    }
    return reports.deliver(report);
  }
};

}  // namespace

void add_replay(const Command& root) {
  const Command command =
      root.subcommand("replay", "Run kernels on recorded inputs, with the recorded strides, and judge them");
  const auto replay = std::make_shared<ReplayCommand>();
  command.option("paths", replay->paths, "Captures, or folders of them", true);
  replay->kernels.declare(command);
  replay->flags.declare(command);
  replay->reports.declare(command);
  command.action([replay] { return (*replay)(); });
}

}  // namespace radiance::cli
