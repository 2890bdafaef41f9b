#include "judge_flags.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/reference/catalog.hpp"
#include "report_options.hpp"

namespace radiance::cli {
namespace {

struct CheckCommand {
  std::vector<std::string> paths;
  JudgeFlags flags;
  ReportOptions reports;

  Result check_file(const std::filesystem::path& path) const {
    Result result{.subject = path.string(), .recorded = true};
    try {
      Capture capture = read_capture(path);
      result.op = capture.op;
      result.meta = capture.meta;
      result.verdict = judge(Call(find_op(result.op), std::move(capture)), flags.options());
    } catch (const InputError& error) {
      result.verdict = {.status = Status::unreadable, .notes = {error.what()}};
    }
    return result;
  }

  int operator()() const {
    Report report;
    for (const std::filesystem::path& path : find_captures(paths)) report.results.push_back(check_file(path));
    return reports.deliver(report);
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
