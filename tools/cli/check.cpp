#include <fmt/core.h>
#include <malloc.h>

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
    Paths files;
    for (const std::string& path : paths) {
      const Paths found = find_captures({path});
      if (found.empty())
        fmt::print(stderr, "radiance-diff: there are no captures (.h5, .hdf5, .hdf, .safetensors) in {}\n",
                   printable(path));
      files.insert(files.end(), found.begin(), found.end());
    }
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
  declare_op_plugin(command);
  const auto check = std::make_shared<CheckCommand>();
  command.option("paths", check->paths, "Captures, or folders of them", true);
  check->flags.declare(command);
  check->reports.declare(command);
  command.action([check] { return (*check)(); });
}

}  // namespace radiance::cli
