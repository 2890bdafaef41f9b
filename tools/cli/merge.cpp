#include "radiance/check/merge.hpp"

#include <fmt/format.h>

#include "radiance/check/json.hpp"
#include "radiance/core/error.hpp"
#include "report_options.hpp"
#include "text_files.hpp"

namespace radiance::cli {
namespace {

struct MergeCommand {
  std::vector<std::string> paths;
  ReportOptions reports;

  int operator()() const {
    std::vector<ShardReport> shards;
    for (const std::string& path : paths) {
      try {
        shards.push_back({path, report_from_json(read_text(path, largest_report_bytes))});
      } catch (const InputError& error) {
        throw InputError(fmt::format("{} is not a readable JSON report: {}", path, error.what()));
      }
    }
    return reports.deliver(merge(std::move(shards)));
  }
};

}  // namespace

void add_merge(const Command& root) {
  const Command command = root.subcommand("merge", "Join the JSON reports of a run's shards");
  const auto merging = std::make_shared<MergeCommand>();
  command.option("reports", merging->paths, "One report of each shard, in any order", true);
  merging->reports.declare(command);
  command.action([merging] { return (*merging)(); });
}

}  // namespace radiance::cli
