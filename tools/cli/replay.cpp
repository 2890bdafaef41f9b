#include "radiance/jobs/replay.hpp"
#include "case_options.hpp"
#include "judge_flags.hpp"
#include "kernel_options.hpp"

namespace radiance::cli {
namespace {

struct ReplayCommand {
  std::vector<std::string> paths;
  KernelOptions kernels;
  JudgeFlags flags;
  ReportOptions reports;
  std::string timeout;
  bool in_process = false, every_file = false;

  int operator()() const {
    const Backend backend = kernels.open(reports);
    ReplayOptions options{flags.options(), {in_process ? 0 : 1, parse_timeout(timeout)}};
    options.judge.detail = reports.wants_detail();
    options.needs_every_file = every_file;
    options.show_progress = show_state;
    options.rerun = [&](const Kernel& kernel, const std::vector<std::string>& files) {
      std::string command = "radiance-diff replay";
      for (const std::string& file : files) command += " " + shell_word(file.starts_with('-') ? "./" + file : file);
      return command + kernels.words(*backend.device, kernel) + flags.words() +
             (timeout.empty() ? "" : " --timeout " + shell_word(timeout));
    };
    return reports.deliver(replay_captures(backend.kernels, paths, *backend.device, options));
  }
};

}  // namespace

void add_replay(const Command& root) {
  const Command command =
      root.subcommand("replay", "Run kernels on recorded inputs, with the recorded strides, and judge them");
  const auto replay = std::make_shared<ReplayCommand>();
  command.option("paths", replay->paths, "Captures, or folders of them", true);
  replay->kernels.declare(command);
  command.flag("--every-file", replay->every_file, "For fixtures: exit with 3 unless some kernel takes each file");
  command.option("--timeout", replay->timeout, "Seconds after which a small launch counts as hung, as in run");
  command.flag("--in-process", replay->in_process, "Run kernels in this process, for a debugger");
  replay->flags.declare(command);
  replay->reports.declare(command);
  command.action([replay] { return (*replay)(); });
}

}  // namespace radiance::cli
