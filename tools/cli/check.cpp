#include <fmt/core.h>

#include "judge_flags.hpp"
#include "radiance/check/recorded.hpp"
#include "radiance/golden/files.hpp"
#include "report_options.hpp"

namespace radiance::cli {
namespace {

struct CheckCommand {
  std::vector<std::string> paths;
  JudgeFlags flags;
  ReportOptions reports;

  int operator()() const {
    const Paths files = find_captures(paths);
    if (files.empty()) fmt::print(stderr, "radiance-diff: there are no captures in {}\n", printable(join(paths, ", ")));
    JudgeOptions options = flags.options();
    options.detail = reports.wants_detail();
    const Recordings recordings{[](const std::filesystem::path& file) { return read_capture(file); }, show_progress,
                                reports.wants_every_result()};
    return reports.deliver(check_captures(files, recordings, options));
  }
};

}  // namespace

void add_check(const Command& root) {
  const Command command = root.subcommand("check", "Judge recorded calls against the reference. Needs no GPU");
  const auto check = std::make_shared<CheckCommand>();
  command.option("paths", check->paths, "Captures, or folders of them", true);
  check->flags.declare(command);
  check->reports.declare(command);
  command.action([check] { return (*check)(); });
}

}  // namespace radiance::cli
