#include <fmt/core.h>

#include "judge_flags.hpp"
#include "kernel_options.hpp"
#include "radiance/check/execute.hpp"
#include "radiance/check/workers.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"
#include "read_call.hpp"
#include "report_options.hpp"

namespace radiance::cli {
namespace {

struct ReplayCommand {
  std::vector<std::string> paths;
  KernelOptions kernels;
  JudgeFlags flags;
  ReportOptions reports;
  std::optional<Index> timeout;
  bool in_process = false;

  // In a worker, which outlives one file because a GPU context is slow to make. The request is "KERNEL=PATH".
  Verdict serve(const Backend& backend, const std::string& request) const {
    const auto [number, path] = parse_assignment(request);
    JudgeOptions options = flags.options();
    options.detail = reports.wants_detail();
    const Kernel& kernel = backend.kernels.at(parse_integer(number, "the kernel's number"));
    return try_kernel(make_fixture(read_call(path)), kernel, *backend.device, options);
  }

  void replay(const Backend& backend, Workers& workers, Result recorded, std::vector<Result>& results) const {
    const Call call = read_call(recorded.subject);
    recorded.op = call.op().name;
    recorded.meta = call.capture().meta;
    const std::size_t before = results.size();
    for (std::size_t number = 0; number < backend.kernels.size(); ++number) {
      const Kernel& kernel = backend.kernels[number];
      if (kernel.op != recorded.op) continue;
      Result result = recorded;
      result.kernel = kernel.name;
      result.verdict = workers.run(fmt::format("{}={}", number, recorded.subject));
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
    const Backend backend = kernels.open(reports);
    Workers workers(*backend.device, [&](const std::string& request) { return serve(backend, request); },
                    {in_process ? 0 : 1, timeout});
    Report report{backend.device->description()};
    for (const std::filesystem::path& path : find_captures(paths)) {
      Result recorded{.subject = path.string(), .recorded = true};
      try {
        replay(backend, workers, recorded, report.results);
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
  command.option("--timeout", replay->timeout, "Seconds after which a small launch counts as hung, as in run", 1);
  command.flag("--in-process", replay->in_process, "Run kernels in this process, for a debugger");
  replay->flags.declare(command);
  replay->reports.declare(command);
  command.action([replay] { return (*replay)(); });
}

}  // namespace radiance::cli
