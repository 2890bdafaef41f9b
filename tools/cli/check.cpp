#include <malloc.h>

#include <algorithm>

#include "judge_flags.hpp"
#include "kernel_options.hpp"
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
    // A heap that grows a little at a time, or maps each large block apart, stops every thread each time it does.
    mallopt(M_TOP_PAD, 8 << 20);
    mallopt(M_MMAP_THRESHOLD, 4 << 20);
    const CaptureListing listing = list_captures(paths);
    JudgeOptions options = flags.options(true);
    options.detail = reports.wants_detail();
    const Recordings recordings{[](const std::filesystem::path& file) { return read_capture(file); }, show_progress,
                                reports.wants_every_result()};
    Report report = check_captures(listing.files, recordings, options);
    listing.tell(report);
    for (const std::string& op : check_accepted(flags.accept)) {
      if (!report.unlisted.contains(op) && std::ranges::count(report.results, op, &Result::op) == 0)
        report.notes.push_back("--accept names " + op + ", which is neither in the catalogue nor among the files");
    }
    return reports.deliver(report);
  }
};

}  // namespace

void add_check(const Command& root) {
  const Command command = root.subcommand("check", "Judge recorded calls against the reference. Needs no GPU");
  declare_op_plugin(command);
  const auto check = std::make_shared<CheckCommand>();
  command.option("paths", check->paths, "Captures, or folders of them", true);
  check->flags.declare(command);
  check->reports.declare(command);
  command.action([check] { return (*check)(); });
}

}  // namespace radiance::cli
